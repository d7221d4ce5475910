import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError

MAF = """\
#version 2.4
Hugo_Symbol\tVariant_Classification\tVariant_Type\tTumor_Sample_Barcode\tMutation_Status
TP53\tMissense_Mutation\tSNP\tP00\tSomatic
TP53\tMissense_Mutation\tSNP\tP00\tSomatic
APC\tFrame_Shift_Del\tDEL\tP01\tSomatic
TP53\tIn_Frame_Ins\tINS\tP01
TP53\tSilent\tSNP\tP02\tSomatic
APC\t3'UTR\tSNP\tP02\tSomatic
BRCA1\tNonsense_Mutation\tSNP\tP02\tGermline
APC\tSplice_Site\tSNP\tELSEWHERE\tSomatic
"""


def test_a_maf_tells_not_sequenced_from_not_mutated(write, matrix, ingest, table_of):
    mutations = {"path": write("m.maf", MAF), "sequenced": write("s.txt", "Sample ID\nP03\n")}

    read = table_of(ingest({"expression": matrix(samples=5), "mutations": mutations}), "mutations")

    assert list(read.columns) == ["ELSEWHERE", "P00", "P01", "P02", "P03", "P04"]
    assert list(read.index) == ["APC", "TP53"]
    np.testing.assert_array_equal(read, [[1, 0, 1, 0, 0, np.nan], [0, 1, 1, 0, 0, np.nan]])


def test_a_patient_listed_as_sequenced_keeps_the_mutations_of_their_aliquot(ingest, table_of):
    variants = pd.DataFrame(
        {
            "sample": ["TCGA-AA-0001-01A-11D", "TCGA-AA-0002-01A-11D"],
            "gene": ["TP53", "TP53"],
            "effect": ["stop_gained", "synonymous_variant;splice_region_variant"],
        }
    )
    sequenced = ["TCGA-AA-0001", "TCGA-AA-0002-01", "TCGA-AA-0003"]

    read = ingest({"mutations": {"path": variants, "sequenced": sequenced}})

    np.testing.assert_array_equal(table_of(read, "mutations"), [[1, 0, 0]])


@pytest.fixture
def segments():
    rng = np.random.default_rng(0)
    cuts = rng.integers(1, 8, 10) * 1_000_000
    rows = [
        (f"P{i}", "chr1", start, end, 50, round(rng.normal(), 3))
        for i, cut in enumerate(cuts)
        for start, end in ((1, cut), (cut + 1, 20_000_000))
    ]
    return pd.DataFrame(
        rows, columns=["ID", "chrom", "loc.start", "loc.end", "num.mark", "seg.mean"]
    )


def test_each_gene_takes_the_segment_that_covers_it(segments, ingest, table_of):
    starts = np.arange(12) * 1_000_000 + 5
    genes = pd.DataFrame(
        {
            "symbol": [f"G{i:02}" for i in range(12)],
            "chr": "1",
            "start": starts,
            "end": starts + 100,
        }
    )

    read = ingest({"copy_number": segments}, annotation={"genes": genes})

    for _, (sample, _, start, end, _, value) in segments.iterrows():
        inside = genes["symbol"][genes["start"].between(start, end)]
        np.testing.assert_allclose(table_of(read, "copy_number").loc[inside, sample], value, 1e-6)


def test_identical_neighbouring_bins_count_once(segments, ingest, table_of):
    read = ingest({"copy_number": segments})

    bins = table_of(read, "copy_number")
    assert len(bins) == 20
    np.testing.assert_array_equal(read.cohort.assays["copy_number"].discovery, ~bins.duplicated())


def test_segments_are_not_mapped_with_another_builds_genes(segments, ingest):
    segments.loc[0, ["chrom", "loc.end"]] = "chr17", 83_000_000  # Only hg38's is so long.
    genes = pd.DataFrame({"symbol": ["A"], "chr": ["1"], "start": [1], "end": [249_200_000]})

    read = ingest({"copy_number": segments}, annotation={"genes": genes})

    assert read.cohort.assays["copy_number"].genes.empty
    assert any("hg38 were cut into 1 Mb bins" in line for line in read.audit.lines())


def test_a_gistic_table_has_three_columns_of_names(write, ingest, table_of):
    text = (
        "Gene Symbol\tLocus ID\tCytoband\ta\tb\nMYC\t4609\t8q24\t2\t0\nPTEN\t5728\t10q23\t-2\t-1\n"
    )

    read = table_of(ingest({"copy_number": write("all_thresholded.txt", text)}), "copy_number")

    assert read.to_dict() == {"a": {"MYC": 2, "PTEN": -2}, "b": {"MYC": 0, "PTEN": -1}}


@pytest.mark.parametrize(
    "head",
    [
        "#1.2\n3\t3\nNAME\tDescription\tz\ty\tx\n",
        "#1.3\n3\t3\t1\t1\nid\tdesc\tz\ty\tx\ntissue\tna\tlung\t2\tskin\n",
    ],
)
@pytest.mark.parametrize("labels", ["B A A", "0 1 1", "tumour normal normal"])
def test_gct_with_cls_and_chip(write, ingest, table_of, head, labels):
    gct = write("e.gct", head + "1_at\t5\t1\t2\t3\n2_at\tna\t3\t4\t7\n3_at\tna\t9\t8\t6\n")
    chip = write("a.chip", "Probe Set ID\tGene Symbol\n1_at\tMYC\n2_at\tMYC\n3_at\t---\n")
    cls = write("e.cls", f"3 2 1\n# B A\n{labels}\n")

    read = ingest({"expression": {"path": gct, "chip": chip}}, clinical=cls)

    assert table_of(read).T.to_dict("list") == {"3_at": [6, 8, 9], "MYC": [5, 3, 2]}
    assert read.outcomes.clinical["class"].to_dict() == {"x": "A", "y": "A", "z": "B"}
    assert read.outcomes.labels == ["class"]


def test_a_gct_cut_short_is_refused(write, ingest):
    with pytest.raises(InputError, match="promises 3 rows"):
        ingest(write("e.gct", "#1.2\n3\t2\nNAME\tDescription\ta\tb\nMYC\tna\t1\t2\n"))


def test_a_xena_matrix_calls_its_genes_sample(write, matrix, ingest):
    frame = matrix(["ENSG00000141510.18", "ENSG00000146648.2", "__no_feature"], ["a", "b", "c"])

    read = ingest(write("xena.tsv", frame.rename_axis("sample").to_csv(sep="\t")))

    assert read.cohort.assays["expression"].features == ["ENSG00000141510", "ENSG00000146648"]


@pytest.mark.filterwarnings("ignore")
def test_anndata_and_mudata(tmp_path, matrix, ingest, table_of):
    anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
    from scipy.sparse import csr_matrix

    rna, protein = anndata.AnnData(matrix().T), anndata.AnnData(matrix(5, seed=1).T)
    rna.layers["sparse"] = csr_matrix(rna.X + 1)
    rna.obs["age"] = np.arange(12)
    rna.write_h5ad(one := tmp_path / "a.h5ad")
    mudata.MuData({"rna": rna, "protein": protein}).write(both := tmp_path / "a.h5mu")

    single = ingest({"expression": {"path": one, "layer": "sparse"}}, clinical=one)
    multi = ingest({"expression": {"path": both, "modality": "rna"}, "protein": both})

    np.testing.assert_allclose(table_of(single), matrix() + 1, rtol=1e-6)
    np.testing.assert_array_equal(single.outcomes.clinical["age"], np.arange(12))
    np.testing.assert_allclose(table_of(multi, "protein"), matrix(5, seed=1), rtol=1e-6)
    with pytest.raises(InputError, match="Set `modality` to one of"):
        ingest(both)


def test_a_cbioportal_folder_needs_no_study_file(tmp_path, write, matrix, table_of):
    def profile(name, alteration, datatype, text):
        write(f"data_{name}.txt", text)
        write(
            f"meta_{name}.txt",
            f"genetic_alteration_type: {alteration}\ndatatype: {datatype}\nstable_id: {name}\n"
            f"data_filename: data_{name}.txt\n",
        )

    profile("mrna", "MRNA_EXPRESSION", "CONTINUOUS", matrix(samples=4).to_csv(sep="\t"))
    profile("z", "MRNA_EXPRESSION", "Z-SCORE", (matrix(samples=4) - 8).to_csv(sep="\t"))
    profile("mutations", "MUTATION_EXTENDED", "MAF", MAF.replace("ELSEWHERE", "P01"))
    long = "Hugo_Symbol\tSample_Id\tValue\nMYC\tP00\t2\nMYC\tP01\t-1\nAPC\tP01\t0\n"
    profile("cna", "COPY_NUMBER_ALTERATION", "DISCRETE_LONG", long)
    profile("panels", "GENE_PANEL_MATRIX", "GENE_PANEL_MATRIX", "SAMPLE_ID\tmutations\nP00\tTINY\n")
    samples = "#a\tb\nPATIENT_ID\tSAMPLE_ID\nA\tP00\nB\tP01\nB\tP02\nC\tP03\n"
    profile("samples", "CLINICAL", "SAMPLE_ATTRIBUTES", samples)
    patients = (
        "PATIENT_ID\tOS_MONTHS\tOS_STATUS\nC\t3\t0:LIVING\nB\t2\t1:DECEASED\nA\t1\t0:LIVING\n"
    )
    profile("patients", "CLINICAL", "PATIENT_ATTRIBUTES", patients)
    write("data_gene_panel_tiny.txt", "stable_id: TINY\ngene_list: TP53\tKRAS\n")
    write("case_lists/s.txt", "stable_id: x_sequenced\ncase_list_ids: P00\tP01\tP02\tP03\n")

    read = read_study(load_study(tmp_path), needs_pathways=False)

    assert read.cohort.samples == ["P00", "P01", "P03"]
    np.testing.assert_allclose(table_of(read), matrix(samples=4)[read.cohort.samples], rtol=1e-6)
    np.testing.assert_array_equal(table_of(read, "mutations"), [[np.nan, 1, 0], [1, 1, 0]])
    np.testing.assert_array_equal(table_of(read, "copy_number").iloc[:, :2], [[np.nan, 0], [2, -1]])
    np.testing.assert_array_equal(read.outcomes.endpoints["OS"], [[1, 0], [2, 1], [3, 0]])
