import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError

THREE = {name: f"{name}.tsv.gz" for name in ("expression", "methylation", "mirna")}
ONE = {"expression": "expression.tsv.gz"}
COREAD = {"expression": "gex", "mutations": "muts", "copy_number": "cnv"}
COHORTS = [
    ("lusc", THREE | {"mutations": "mutations.tsv.gz"}, "clinical.tsv", 106, "zscore"),
    ("crc", ONE | {"mutations": "mutations.maf.gz"}, "clinical.tsv", 92, "counts"),
    ("gbm", ONE | {"copy_number": "copy_number.seg.gz"}, "clinical.tsv", 84, "zscore"),
    ("golub", ONE, "clinical.tsv", 72, "intensity"),
    ("colon_array", ONE, "clinical.tsv", 250, "log"),
    ("ccle", ONE, "lines.tsv", 500, "log"),
    (
        "coread",
        {name: f"COREAD_CMS13_{short}.csv" for name, short in COREAD.items()},
        "COREAD_CMS13_subtypes.csv",
        121,
        "log",
    ),
    ("formats/gsea", {"expression": "Leukemia_hgu95av2.gct"}, "Leukemia.cls", 48, "intensity"),
    (
        "formats/laml",
        {"mutations": "tcga_laml.maf.gz", "copy_number": "LAML_CBS_segments.tsv.gz"},
        "tcga_laml_annot.tsv",
        200,
        "binary",
    ),
]


@pytest.fixture
def read(real_data, ingest):
    def cohort(folder, assays, **study):
        tables = real_data / "annotation"
        chips = list((real_data / folder).glob("*.chip"))
        annotation = {
            "genes": tables / "genes_grch37.tsv.gz",
            "probes": chips or tables / "cpg_genes_27k.tsv.gz",
            "mirna_targets": tables / "mirna_targets.tsv.gz",
        }
        paths = {name: real_data / folder / file for name, file in assays.items()}
        gene_sets = real_data / "gene_sets" / "pid.gmt"
        return ingest(paths, gene_sets=gene_sets, annotation=annotation, **study)

    return cohort


@pytest.mark.parametrize(("folder", "assays", "clinical", "n", "scale"), COHORTS)
def test_public_cohorts_are_read_as_they_are(real_data, read, folder, assays, clinical, n, scale):
    ingested = read(folder, assays, clinical=real_data / folder / clinical, pathways=True)

    assert len(ingested.cohort.samples) == n
    assert ingested.cohort.assays[next(iter(assays))].recipe.scale == scale
    assert len(ingested.cohort.pathways) > 50
    assert ingested.outcomes.clinical.notna().any(axis=1).all()
    assert not any("look" in text or "sex" in text for text in map(str, ingested.audit.warnings))


def test_brca_has_lost_its_gene_names(read):
    assert len(read("brca", THREE).cohort.samples) == 348
    with pytest.raises(InputError, match=r"coverage is too low.*`method: pca`"):
        read("brca", THREE, pathways=True)


def test_the_cbioportal_study(real_data):
    ingested = read_study(load_study(real_data / "formats/cbioportal"), needs_pathways=False)

    assert list(ingested.cohort.assays) == ["copy_number", "expression", "methylation", "mutations"]
    assert ingested.outcomes.endpoints["OS"].loc["TCGA-A1-A0SK"].tolist() == [31.77, 1]


def test_the_slip_in_the_published_lung_matrix_is_caught(real_data, ingest):
    assays = {name: real_data / "lusc" / file for name, file in THREE.items()}
    frame = pd.read_csv(assays["methylation"], sep="\t", index_col=0)
    probes = real_data / "annotation" / "cpg_genes_27k.tsv.gz"
    assays["methylation"] = frame.set_axis(np.roll(frame.columns, 1), axis=1)

    read = ingest(assays, annotation={"probes": probes})

    assert str(read.audit.warnings[0]).startswith(
        "The sample names of methylation look shifted by 1"
    )
    assert not read.cohort.assays["methylation"].discovery.any()
