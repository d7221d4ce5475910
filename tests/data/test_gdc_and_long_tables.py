import gzip

import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError
from raypipe.io import files

STAR = (
    "# gene-model: GENCODE v36\n"
    "gene_id\tgene_name\tgene_type\tunstranded\tstranded_first\ttpm_unstranded\n"
    "N_unmapped\t\t\t900\t900\t\n"
    "ENSG00000136997.21\tMYC\tprotein_coding\t{0}\t0\t{0}.5\n"
    "ENSG00000141510.18\tTP53\tprotein_coding\t7\t0\t1.25\n"
)
MAF = "#version gdc-1.0.0\nHugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\n"
SEGMENTS = (
    "GDC_Aliquot\tChromosome\tStart\tEnd\tNum_Probes\tSegment_Mean\nu\t1\t1\t3000000\t9\t0.{}\n"
)
HEADER = "File ID\tFile Name\tData Category\tData Type\tCase ID\tSample ID\t"


@pytest.fixture(params=["TCGA-AA-000{}", "C3L-0000{}"])
def download(request, write, tmp_path):
    """Three patients, of whom the first also has a normal sample and a metastasis."""
    cases, rows = [request.param.format(i) for i in (1, 2, 3)], []
    is_old = request.param.startswith("TCGA")

    def add(data_type, name, text, case, code="01A", tissue=("Primary Tumor", "Tumor\tPrimary")):
        write(f"id{len(rows)}/{name}", gzip.compress(text.encode()) if ".gz" in name else text)
        sample, tissue = f"{case}-{code}", tissue[not is_old]
        if data_type.endswith("Mutation"):
            case, sample = f"{case}, {case}", f"{case}-10A, {sample}"
            tissue = (
                "Blood Derived Normal, Primary Tumor" if is_old else "Normal, Tumor\tNA, Primary"
            )
        rows.append(f"id{len(rows)}\t{name}\tx\t{data_type}\t{case}\t{sample}\t{tissue}\n")

    star = "Gene Expression Quantification"
    add(star, "a.tsv", STAR.format(40), cases[0], "11A", ("Solid Tissue Normal", "Normal\tNA"))
    add(star, "b.tsv", STAR.format(30), cases[0], "06A", ("Metastatic", "Tumor\tMetastatic"))
    for i, case in enumerate(cases):
        add(star, f"c{i}.tsv", STAR.format(i + 1), case)
        add(
            "Methylation Beta Value",
            "betas.txt",
            f"cg01\t0.{i + 1}\ncg02\tNA\ncg0{3 + i}\t.5\n",
            case,
        )
        add(
            "Masked Somatic Mutation", f"{i}.maf.gz", MAF + "TP53\tNonsense_Mutation\tu\n" * i, case
        )
        add("Masked Copy Number Segment", f"{i}.seg.txt", SEGMENTS.format(i), case)
    tissue = "Sample Type" if is_old else "Tissue Type\tTumor Descriptor"
    write("gdc_sample_sheet.2025-01-01.tsv", f"{HEADER}{tissue}\n{''.join(rows)}")
    return tmp_path, cases


def test_a_gdc_folder_needs_no_study_file(download, table_of):
    folder, cases = download
    scales = {f"assays.{kind}.scale": "none" for kind in ("expression", "methylation")}

    read = read_study(load_study(folder, scales), needs_pathways=False)

    assert read.cohort.samples == cases
    assert table_of(read).T.to_dict("list") == {"MYC": [1, 2, 3], "TP53": [7, 7, 7]}
    np.testing.assert_allclose(table_of(read, "methylation").loc["cg01"], [0.1, 0.2, 0.3], 1e-6)
    np.testing.assert_array_equal(table_of(read, "methylation").loc["cg04"], [np.nan, 0.5, np.nan])
    np.testing.assert_array_equal(table_of(read, "mutations"), [[0, 1, 1]])
    np.testing.assert_allclose(table_of(read, "copy_number").iloc[0], [0, 0.1, 0.2], 1e-6)
    assert read.audit.spellings[f"{cases[1]}-01A"] == cases[1]


def test_a_gdc_folder_is_hashed_and_must_be_whole(download, ingest, table_of):
    folder, _ = download
    before = files.sha256(str(folder))
    (sheet,) = folder.glob("*.tsv")
    read = ingest({"expression": {"path": sheet, "measure": "tpm_unstranded", "scale": "none"}})

    (folder / "id2" / "c0.tsv").unlink()

    assert table_of(read).loc["MYC"].tolist() == [1.5, 2.5, 3.5]
    assert files.sha256(str(folder)) != before
    sheet.rename(folder / "files.tsv")
    with pytest.raises(InputError, match=r"1 of the 5 files .* 'c0\.tsv'"):
        ingest(folder)


def melted(frame, headers):
    return frame.stack().reset_index().set_axis(headers, axis=1).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("headers", "extra"),
    [
        (["feature", "sample", "value"], {}),
        (["Gene Symbol", "Patient ID", "whatever"], {}),
        (["gene", "sample_id", "log2_TPM"], {"batch": 1, "p_value": 0.5}),
        (["Assay", "SampleID", "NPX"], {"OlinkID": "OID1", "LOD": 0.1}),
        (["Var1", "Var2", "value"], {}),
        (["variable", "id", "value"], {}),
    ],
)
def test_a_long_table_equals_the_matrix(matrix, ingest, table_of, write, headers, extra):
    values = matrix()
    values.iloc[3, 4] = np.nan
    long = melted(values, headers).assign(**extra)

    for source in (long, write("long.csv", long.iloc[:, ::-1].to_csv())):
        np.testing.assert_allclose(table_of(ingest(source)), values, rtol=1e-6)


def test_one_long_table_may_hold_several_assays(matrix, ingest, table_of):
    headers = ["feature", "sample", "value"]
    parts = {"RNA": matrix(), "protein": matrix(seed=1)}
    long = pd.concat(melted(values, headers).assign(view=view) for view, values in parts.items())

    read = ingest({"expression": {"path": long, "modality": "RNA"}, "protein": long})

    np.testing.assert_allclose(table_of(read), parts["RNA"], rtol=1e-6)
    np.testing.assert_allclose(table_of(read, "protein"), parts["protein"], rtol=1e-6)
    with pytest.raises(InputError, match=r"'view' divides it.*`assays\.expression\.modality`"):
        ingest(long)


def test_a_long_table_with_several_columns_of_numbers_needs_the_measure(matrix, ingest, table_of):
    long = melted(matrix(), ["gene", "sample", "x"]).assign(y=1.0)

    with pytest.raises(InputError, match=r"`assays\.expression\.measure`"):
        ingest(long)
    read = ingest({"expression": {"path": long, "measure": "x"}})
    np.testing.assert_allclose(table_of(read), matrix(), rtol=1e-6)
