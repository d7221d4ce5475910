"""A name planted in any kind of input is in no anonymous page, export or pruned output."""

import numpy as np
import pandas as pd
import pytest

import raypipe
from raypipe.data.simulate import simulate
from tests.support.runs import traces

HERE = {"engine": "inline", "quiet": True}


def planted_study(folder, seed):
    """Return a study with a unique name wherever one can stand, and the names by their place."""
    rng = np.random.default_rng(seed)

    def name():
        return "Q" + "".join(rng.choice(list("BCDFGHJKLMNPRSTVWXZ"), 9))

    cohort = simulate(n_samples=50, n_subtypes=2, n_pathways=6, seed=seed)
    samples = {old: name() for old in cohort.clinical.index}
    assays = {kind: table.rename(columns=samples) for kind, table in cohort.assays.items()}
    clinical = cohort.clinical.rename(index=samples).rename_axis("sample")
    clinical["person"] = [name() for _ in samples]
    clinical["record"] = [name() for _ in samples]
    clinical["remarks"] = [f"seen by {name()}" for _ in samples]

    leaver, unlisted, first_biopsy, second_biopsy, blank, outlier, twin = clinical.index[:7]
    clinical.loc[second_biopsy, "person"] = clinical.loc[first_biopsy, "person"]
    outsiders = {place: name() for place in ("clinical", "exclude", "clusters", "folder")}
    clinical.loc[outsiders["clinical"]] = clinical.iloc[-1].to_dict() | {"person": name()}
    clinical = clinical.astype({"os_days": object})
    clinical.loc[twin, "os_days"] = np.nan
    assays["mirna"][blank] = np.nan
    assays["expression"][outlier] = rng.permutation(assays["expression"][outlier].to_numpy())
    assays["methylation"][twin] = assays["methylation"][leaver]
    calls = assays["mutations"].stack().loc[lambda cells: cells > 0].index.to_frame(index=False)
    maf = calls.set_axis(["Hugo_Symbol", "Tumor_Sample_Barcode"], axis=1)

    (folder := folder / outsiders["folder"]).mkdir()
    paths = {kind: str(folder / f"{kind}.tsv") for kind in (*assays, "clinical")}
    for kind, table in {**assays, "clinical": clinical}.items():
        table.to_csv(paths[kind], sep="\t")
    maf.assign(Variant_Classification="Missense_Mutation").to_csv(
        paths["mutations"], sep="\t", index=False
    )
    consenting = [record for record in clinical["record"] if record != clinical["record"][unlisted]]
    study = cohort.study() | {
        "clinical": paths.pop("clinical"),
        "assays": paths,
        "samples": {
            "patient": "person",
            "where": {"record": consenting},
            "exclude": [outsiders["exclude"]],
        },
        "method": "pca",
        "protocol": "quick",
        "k_max": 3,
    }
    return study, clinical, outsiders


def names_in(rows):
    words = rows[["person", "record"]].stack().tolist() + rows["remarks"].str[8:].tolist()
    return [name.encode() for name in [*rows.index, *words]]


@pytest.mark.parametrize("seed", [0, 1])
def test_no_planted_name_survives(tmp_path, seed):
    study, clinical, outsiders = planted_study(tmp_path, seed)
    out, public = tmp_path / "out", tmp_path / "public"
    if seed:  # The study's own clusters, with a sample that no assay has.
        given = (
            clinical["subtype"]
            .rename("cluster")
            .rename({outsiders["clinical"]: outsiders["clusters"]})
        )
        study["clusters"] = pd.DataFrame(given).reset_index()
    raypipe.run(study, out, **HERE)
    raypipe.predict(out, study, tmp_path / "calls", quiet=True)
    leavers = clinical.iloc[:2]
    study["samples"]["exclude"].append(leavers["person"].iloc[0])
    raypipe.refresh(study, out, **HERE)
    assert traces(out, names_in(leavers))

    raypipe.report(out, anonymous=True, out=public / "run.html")
    raypipe.report(tmp_path / "calls", anonymous=True, out=public / "calls.html")
    raypipe.export(out, public / "classifier.parquet")
    raypipe.prune(out)

    strangers = [name.encode() for name in outsiders.values()]
    assert traces(public, names_in(clinical) + strangers) == []
    assert traces(out, names_in(leavers) + strangers[:-1]) == []  # The files keep their paths.
