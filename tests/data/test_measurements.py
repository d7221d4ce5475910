import numpy as np
import pandas as pd
import pytest

from raypipe.errors import InputError

SAMPLES = [f"P{i:02}" for i in range(12)]
AS_GIVEN = {"scale": "none", "normalize": "none"}


def noise(frame, scale=1e-3):
    return frame * 0 + np.random.default_rng(5).random(frame.shape) * scale


def named(frame, template):
    return frame.set_axis([template.format(s, i) for i, s in enumerate(frame)], axis=1)


@pytest.fixture
def read(ingest, table_of, write):
    def values(frame, clinical=(), **options):
        path = write("a.tsv", frame.to_csv(sep="\t"))
        assay = {"path": path, **AS_GIVEN, **options}
        return table_of(ingest({"protein": assay}, clinical=clinical), "protein")

    return values


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("level", "others"),
    [
        ("{}", ["{} Detection Pval"]),
        ("{}", ["Detection Pval"]),
        ("{}", ["Detection.Pval.{1}"]),
        ("{}", ["{}_Nachweisgrenze"]),
        ("{}.AVG_Beta", ["{}.Detection Pval", "{}.Signal_A", "{}.Signal_B", "{}.Intensity"]),
        ("AVG_Signal-{}", ["BEAD_STDERR-{}", "Avg_NBEADS-{}", "Detection-{}"]),
        ("LFQ intensity {}", ["Intensity {}", "iBAQ {}", "MS/MS count {}", "Unique peptides {}"]),
        (
            "Reporter intensity corrected {}",
            ["Reporter intensity {}", "Reporter intensity count {}"],
        ),
        ("{} MaxLFQ Intensity", ["{} Intensity", "{} Total Spectral Count"]),
        ("Abundances (Normalized): {}", ["Abundance: {}", "Abundances Count: {}"]),
        ("{}_expected_count", ["{}_TPM", "{}_FPKM"]),
        ("{}_FPKM", ["{}_conf_lo", "{}_conf_hi"]),
        ("{} Messwert", ["{} p-Wert"]),
        ("{} Log Ratio", ["{} Unshared Log Ratio"]),
        ("read_count_{}", ["reads_per_million_miRNA_mapped_{}"]),
        ("{}", ["{}_SD", "{} p-Wert"]),
    ],
)
def test_one_measure_is_read_for_each_sample(matrix, read, level, others, transposed):
    values = matrix()
    table = pd.concat([*(named(noise(values), t) for t in others), named(values, level)], axis=1)

    found = read(table.T.rename_axis("sample") if transposed else table)

    assert list(found.columns) == SAMPLES
    np.testing.assert_allclose(found, values, rtol=1e-6)


def test_the_setting_chooses_the_measure_and_two_channels_need_it(matrix, read):
    values = matrix()
    table = named(values, "{} Methylated signal").join(named(values + 1, "{} Unmethylated signal"))

    np.testing.assert_allclose(read(table, measure="unmethylated signal"), values + 1, rtol=1e-6)
    with pytest.raises(InputError, match=r"a\.tsv: each sample has.*`assays\.protein\.measure`"):
        read(table)
    with pytest.raises(InputError, match="no header holds 'beta'"):
        read(table, measure="beta")


@pytest.mark.parametrize(
    "header",
    [
        "QC_1",
        "Score",
        "baseMean",
        "log2FoldChange",
        "adj.P.Val",
        "q values",
        "Mol. weight [kDa]",
        "Länge",
    ],
)
def test_a_column_about_the_features_is_no_sample(matrix, read, header):
    values = matrix()

    found = read(values.assign(**{header: noise(values["P00"], 900)}))

    assert list(found.columns) == SAMPLES


@pytest.mark.parametrize(
    "samples",
    [
        [f"{group}_{i}" for group in ("CR", "SD", "PD") for i in range(4)],
        [f"{group}_{i}" for group, n in (("Alpha", 4), ("Beta", 8)) for i in range(n)],
        [f"P{i}_{visit}" for i in range(6) for visit in ("pre", "post")],
        [f"P{i}{repeat}" for i in range(6) for repeat in ("", "_rep")],
        [f"{row}{i}" for row in "LMNT" for i in range(3)],
        [f"S{i}_counts" for i in range(12)],
        ["HELA", "JURKAT", "MINO", "SEM", "VARUN", *SAMPLES],
        [f"{centre}-{i}" for centre in ("SE", "SD", "cALL") for i in range(4)],
        [f"{response}_P{i}" for response in ("CR", "SD", "PD") for i in range(4)],
        [f"{cell}_D{i}" for cell in ("Alpha", "Beta", "Delta") for i in range(4)],
        ["AB", "SD", "CV", "MW", "JK"],
    ],
)
def test_samples_whose_names_look_like_measures_stay(matrix, read, samples):
    assert list(read(matrix(samples=samples)).columns) == sorted(samples)


def test_a_measure_leaves_the_name_where_the_clinical_table_has_none(matrix, ingest):
    read = ingest(named(matrix(), "{}_TPM"), clinical=pd.DataFrame({"sample": SAMPLES, "age": 50}))

    assert read.cohort.samples == SAMPLES
    assert read.audit.spellings["P03_TPM"] == "P03"


def test_unknown_words_over_columns_of_another_scale_are_refused(matrix, read):
    table = named(matrix(), "{} Messwert").join(named(noise(matrix()), "{} Güte"))

    with pytest.raises(InputError, match=r"several columns \(Güte, Messwert\)"):
        read(table)
    assert list(read(table, measure="Messwert").columns) == SAMPLES


def test_a_short_word_that_ends_a_samples_name_is_no_measure(matrix, read):
    values = matrix(samples=[f"P{i}_{response}" for i, response in enumerate(["PR", "SD"] * 4)])

    found = read(named(values, "LFQ intensity {}").join(named(values, "iBAQ {}")))

    assert list(found.columns) == list(values.columns)


def test_maxquants_table_as_it_is_written(matrix, read):
    values = matrix(80)
    about = {
        "Peptide counts (all)": ["3", "12;4"] * 40,
        "Gene names": values.index + ["", ";OTHER"] * 40,
        "Peptides": 4,
        "Score": np.arange(80.0),
        "Intensity": values.sum(axis=1),
        "Fraction 1": 3,
        "Reverse": [""] * 79 + ["+"],
        "Potential contaminant": ["+"] + [""] * 79,
        "id": range(80),
    }
    kinds = pd.DataFrame("By MS/MS", values.index, values.columns)
    parts = [named(kinds, "Identification type {}"), named(values, "LFQ intensity {}")]
    table = pd.DataFrame(about, values.index).join(parts)

    found = read(table.set_axis(pd.Index([f"Q{i:05}" for i in range(80)], name="Protein IDs")))

    pd.testing.assert_frame_equal(found, values[1:-1], check_dtype=False, check_names=False)


def test_gistics_peaks_are_read_once(matrix, read):
    peaks = [f"Deletion Peak {i}" for i in range(3)]
    table = matrix([*peaks, *(f"{peak} - CN values" for peak in peaks)]).rename_axis("Unique Name")

    found = read(table.assign(**{"q values": 0.01, "Broad or Focal": ""}))

    assert (list(found.index), list(found.columns)) == (peaks, SAMPLES)


@pytest.fixture
def facts():
    days = np.arange(12) * 90 + 30
    return pd.DataFrame(
        {"Überleben": days, "E": [0, 1] * 6, "Age": 60, "tumour size": 2.5, "LDH": days / 7},
        pd.Index(SAMPLES, name="sample"),
    )


@pytest.mark.parametrize("copy", ["all.csv", "copy.csv"])
def test_one_table_may_hold_both_the_assay_and_the_clinical_data(
    matrix, ingest, write, facts, copy
):
    genes = matrix(["EFS", "TTR", *(f"GENE{i}" for i in range(20))])
    path = write("all.csv", facts.join(genes.T).to_csv())
    endpoints = {"OS": {"time": "überleben", "event": "E"}}

    read = ingest(
        path, clinical=write(copy, path.read_text()), endpoints=endpoints, covariates=["LDH"]
    )

    assert read.cohort.assays["expression"].features == sorted(genes.index)
    assert sorted(read.outcomes.clinical) == sorted(facts)


def test_clinical_values_copied_into_an_assay_are_not_features(matrix, ingest, facts):
    copied = facts.rename(columns={"Überleben": "T1"}).assign(PFS_MONTHS=3.0, Typ=[1, 2] * 6)
    clinical = facts.assign(GENE001=[0, 1] * 6, GENE002=matrix().iloc[2], Typ=["a", "b"] * 6)
    study = {"endpoints": {"OS": {"time": "Überleben", "event": "E"}}, "labels": ["GENE001", "Typ"]}

    read = ingest(pd.concat([matrix(), copied.T]), clinical=clinical, **study)

    assert read.cohort.assays["expression"].features == list(matrix().index)


def test_a_feature_that_shares_one_value_with_the_times_stays(matrix, ingest, facts):
    values = matrix()
    values.iloc[0] = [30, 0, 0] * 4

    read = ingest(values, clinical=facts, endpoints={"OS": {"time": "Überleben", "event": "E"}})

    assert read.cohort.assays["expression"].features == list(values.index)


@pytest.mark.parametrize("statistic", ["Mean", "Median", "Max", "Min", "Sum", "SD"])
@pytest.mark.parametrize("centred", [False, True])
def test_values_tell_a_statistic_from_a_sample_of_that_name(matrix, read, statistic, centred):
    table = matrix(60, [statistic, *SAMPLES]) - 8 * centred
    computed = table[SAMPLES].agg(statistic.lower().replace("sd", "std"), axis=1)

    assert statistic in read(table)
    assert list(read(table.assign(**{statistic: computed}))) == SAMPLES


@pytest.mark.parametrize(("name", "features"), [("REF1", 30), ("PI", 30), ("Max", 10)])
def test_a_name_that_values_cannot_settle_is_refused_until_the_study_does(
    matrix, ingest, name, features
):
    table = matrix(features, [*SAMPLES, name])

    with pytest.raises(InputError, match=rf"{name} may be samples.*`samples\.skip`"):
        ingest(table)
    assert name in ingest(table, clinical=pd.DataFrame({"sample": table.columns})).cohort.samples
    assert ingest(table, clinical=pd.DataFrame({"sample": SAMPLES})).cohort.samples == SAMPLES
    assert ingest(table, samples={"skip": [name]}).cohort.samples == SAMPLES


def test_a_gene_named_like_an_endpoint_stays_unless_it_holds_that_endpoint(matrix, ingest, facts):
    logs = matrix(["DSS", "KIT", "PFI", "TP53"])
    counts = (2**logs).round()

    copied = ingest(logs, clinical=facts.assign(PFI=logs.loc["PFI"]))
    known = ingest(counts, gene_sets={"set": ["DSS"]})

    for read in (copied, known):
        assert read.cohort.assays["expression"].features == ["DSS", "KIT", "TP53"]


def test_an_endpoint_is_no_feature_in_another_unit_or_coding(matrix, ingest, facts):
    copied = pd.DataFrame({"Monate": (facts["Überleben"] / 30.4).round(1), "Tod": facts["E"] + 1})
    endpoints = {"OS": {"time": "Überleben", "event": "E"}}

    read = ingest(pd.concat([matrix(), copied.T]), clinical=facts, endpoints=endpoints)

    assert read.cohort.assays["expression"].features == list(matrix().index)


@pytest.mark.parametrize("n_events", [1, 6])
def test_a_sparse_feature_is_no_copy_of_a_rare_event(matrix, ingest, n_events):
    values = matrix(samples=80)
    values.iloc[0] = [0] * 79 + [2.5]
    clinical = pd.DataFrame({"t": 9, "e": np.arange(80) >= 80 - n_events}, values.columns)

    read = ingest(values, clinical=clinical * 1, endpoints={"OS": {"time": "t", "event": "e"}})

    assert read.cohort.assays["expression"].features == list(values.index)


def test_values_tell_a_gene_from_a_clinical_column_of_the_same_name(matrix, ingest, facts):
    genes = matrix(["AGE", "KIT", "OS", "SEX", "TP53"])
    clinical = facts.assign(OS=facts["E"], KIT=genes.loc["KIT"])
    study = {"endpoints": {"OS": {"time": "Überleben", "event": "OS"}}, "covariates": ["Age"]}
    copies = genes.T.assign(AGE=np.arange(12) + 40.5, OS=facts["E"], SEX=[1, 2] * 6).T

    kept, cleaned = ingest(genes, clinical=clinical, **study), ingest(copies)

    assert kept.cohort.assays["expression"].features == list(genes.index)
    assert cleaned.cohort.assays["expression"].features == ["KIT", "TP53"]


def test_a_panel_and_its_clinical_grades_are_two_tables(matrix, ingest):
    panel = matrix(["ER", "HER2", "PR"])

    read = ingest({"protein": panel}, clinical=(panel.T > 8).astype(int), labels=["ER"])

    assert read.cohort.assays["protein"].features == list(panel.index)
    assert list(read.outcomes.clinical) == list(panel.index)


def test_a_gene_whose_mutation_is_the_label_stays_a_feature(matrix, ingest):
    mutated = (matrix(["IDH1", "TP53", "ATRX"]) > 8).astype(int)

    read = ingest({"mutations": mutated}, clinical=mutated.T[["IDH1"]], labels=["IDH1"])

    assert "IDH1" in read.cohort.assays["mutations"].features
