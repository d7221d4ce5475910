import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.errors import InputError


def stored(parts):
    """Return parts as they come back from Parquet, NumPy and JSON."""
    back = {}
    for name, part in parts.items():
        if isinstance(part, pd.DataFrame):
            assert part.index.equals(pd.RangeIndex(len(part)))
            back[name] = pd.read_parquet(io.BytesIO(part.to_parquet()))
        elif isinstance(part, np.ndarray):
            assert part.dtype.kind in "biuf"
            back[name] = part.copy()
        else:
            back[name] = json.loads(json.dumps(part, allow_nan=False))
    return back


def bits(parts):
    def of(part):
        if isinstance(part, pd.DataFrame):
            return part.to_csv()
        return part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part)

    return {name: of(part) for name, part in parts.items()}


def test_everything_survives_storage(simulation, ingest):
    read = ingest(**simulation.study(), batch="sex", pathways=True, network=True)

    for whole in (read.cohort, read.outcomes, read.audit):
        again = type(whole).from_parts(stored(whole.to_parts()))
        assert bits(again.to_parts()) == bits(whole.to_parts())
    pd.testing.assert_frame_equal(
        read.outcomes.from_parts(read.outcomes.to_parts()).clinical, read.outcomes.clinical
    )


def test_the_cohort_depends_on_no_order_format_or_outcome(simulation, ingest, tmp_path):
    def shuffled(frame):
        return frame.sample(frac=1, random_state=1).sample(frac=1, axis=1, random_state=2)

    repeats = simulation.expression[:40].set_axis(simulation.expression.index[np.arange(40) % 9])
    simulation = replace(simulation, expression=pd.concat([simulation.expression, repeats]))
    written = load_study(simulation.write(tmp_path))
    expected = read_study(written, needs_pathways=True, needs_network=True).cohort

    assays = {name: shuffled(frame) for name, frame in reversed(simulation.assays.items())}
    read = ingest(
        assays | {"methylation": assays["methylation"].T},
        gene_sets={name: genes[::-1] for name, genes in reversed(simulation.gene_sets.items())},
        annotation={name: shuffled(table) for name, table in simulation.annotation.items()},
        pathways=True,
        network=True,
    )

    assert bits(read.cohort.to_parts()) == bits(expected.to_parts())


def test_pathways_hold_the_features_of_their_genes(simulation, ingest):
    cohort = ingest(**simulation.study(), pathways=True).cohort
    probes, targets = (simulation.annotation[name] for name in ("probes", "mirna_targets"))

    for pathway, genes in simulation.gene_sets.items():
        members = cohort.pathways[pathway]
        names = {
            name: set(np.take(cohort.assays[name].features, at)) for name, at in members.items()
        }
        assert names["expression"] == set(genes)
        assert names["methylation"] == set(probes["probe"][probes["gene"].isin(genes)])
        hits = targets["mirna"][targets["gene"].isin(genes)].value_counts()
        assert f"hsa-{hits.index[0]}-5p" in names["mirna"] <= set("hsa-" + hits.index + "-5p")


def test_six_assays_that_cover_different_patients_keep_them_all(matrix, ingest, table_of):
    whole = matrix(samples=40)
    widths = [1, 2, 5, 30, 30, 30]
    frames = {f"a{i}": whole.iloc[:n, 6 * i : 6 * i + 10] for i, n in enumerate(widths)}

    read = ingest({name: {"path": frame, "kind": "other"} for name, frame in frames.items()})

    for name, frame in frames.items():
        np.testing.assert_allclose(table_of(read, name), frame.reindex(columns=whole.columns), 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_assay_may_have_one_feature(write, matrix, ingest, transposed):
    one = matrix(["PSA"]).rename_axis(None)
    path = write("p.csv", (one.T if transposed else one).to_csv())

    assay = ingest({"expression": matrix(), "protein": path}).cohort.assays["protein"]

    np.testing.assert_allclose(assay.values, one.T, rtol=1e-6)
    assert assay.discovery.tolist() == [True]


def test_a_very_wide_assay_keeps_its_most_variable_features(matrix, ingest):
    frame = matrix(400)

    read = ingest(frame, max_features=50)

    assert read.cohort.assays["expression"].features == sorted(frame.var(axis=1).nlargest(50).index)
    assert any("50 most variable of 400" in line for line in read.audit.lines())


def test_uninformative_features_stay_out_of_discovery(matrix, ingest):
    frame = matrix(600)
    frame.loc["ZERO"], frame.loc["FLAT"], frame.loc["EMPTY"] = 0, 8, np.nan
    frame.loc["TWIN"], frame.loc["XIST"] = frame.loc["GENE007"], frame.loc["GENE001"] + 0.1

    read = ingest(frame, gene_sets={"set": ["TWIN", "GENE001", "GENE002", "ZERO"]}, pathways=True)

    assay = read.cohort.assays["expression"]
    features = np.array(assay.features)
    assert features[~assay.discovery].tolist() == ["EMPTY", "FLAT", "TWIN", "XIST", "ZERO"]
    members = features[read.cohort.pathways["set"]["expression"]]
    assert members.tolist() == ["GENE001", "GENE002", "GENE007"]
    kept = ingest(frame, sex_chromosomes="keep").cohort.assays["expression"]
    assert kept.discovery[kept.features.index("XIST")]


def test_a_driver_informs_discovery_and_a_rare_mutation_only_evaluation(matrix, ingest):
    frame = 0 * matrix(["KRAS", "TTN"], 100)
    frame.iloc[0, :20], frame.iloc[1, :2] = 1_000, 1_000

    assay = ingest({"mutations": frame}).cohort.assays["mutations"]

    assert assay.values.sum(axis=0).tolist() == [20, 2]
    assert assay.discovery.tolist() == [True, False]


def test_features_can_be_listed_in_a_file(write, matrix, ingest):
    assay = {"path": matrix(), "features": write("keep.txt", "gene\r\ngene003\r\nGENE001\r\n")}

    assert ingest({"expression": assay}).cohort.assays["expression"].features == [
        "GENE001",
        "GENE003",
    ]


def test_bad_studies_are_refused_with_a_remedy(matrix, ingest):
    sets = {f"set{i}": [f"GENE{i:03}", f"OTHER{i}", "MYC"] for i in range(20)}
    with pytest.raises(InputError, match=r"absent\.tsv: no such file"):
        ingest("absent.tsv")
    with pytest.raises(InputError, match="expression and protein share no samples"):
        ingest({"expression": matrix(), "protein": matrix(samples=["Q1", "Q2"])})
    with pytest.raises(InputError, match=r"no feature of expression maps.*`method: pca`"):
        ingest(matrix(), gene_sets={"set": ["TP53", "MYC", "APC"]}, pathways=True)
    with pytest.raises(InputError, match=r"only 0 of 20 gene sets.*`method: pca`"):
        ingest(matrix(), gene_sets=sets, pathways=True)
    with pytest.raises(InputError, match="No feature of expression can tell samples apart"):
        ingest(0 * matrix())
