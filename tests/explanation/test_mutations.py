from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from raypipe.explanation.alterations import mutations
from tests.support.planted import clusters_of, cohort_of

CLUSTERS = np.repeat([1, 2, 3], [70, 50, 30])


def passengers(rng, burden):
    rate = rng.lognormal(-4, 0.8, 400) * (burden * rng.lognormal(0, 0.4, 150))[:, None]
    return (rng.poisson(rate) > 0) * 1.0


def described(values, clusters=CLUSTERS, **options):
    cohort = cohort_of(mutations=values)
    genes = cohort.assays["mutations"].features
    sets = {f"S{first}": [*genes[first : first + 20], "OTHER"] for first in range(0, 200, 20)}
    found = mutations(replace(cohort, gene_sets=sets), "mutations", clusters, 0, **options)
    return found.tables, found.summary["mutations"]["mutations"]


def test_tenfold_burden_makes_no_driver_and_hides_none():
    rng, burden = np.random.default_rng(0), np.where(CLUSTERS == 3, 10, 1)
    runs = [described(passengers(rng, burden)) for _ in range(12)]
    driven = passengers(rng, burden)
    driven[:, 3] = rng.random(150) < np.where(CLUSTERS == 2, 0.85, 0.05)

    assert all((tables["mutation_enrichment"]["q_value"] < 0.05).sum() > 50 for tables, _ in runs)
    assert all(summary["load_p_value"] < 1e-6 for _, summary in runs)
    assert not any(summary["enriched"] for _, summary in runs)
    assert sum(len(summary["pathways"]) > 0 for _, summary in runs) <= 1
    tables, summary = described(driven)
    assert summary["enriched"] == {"2": ["G00003"]}
    assert list(summary["pathways"]) == ["S0"]
    behind = tables["pathway_burden"].query("pathway == 'S0' and cluster == 2").iloc[0]
    hits = driven[CLUSTERS == 2, :20].sum(axis=0)
    assert behind[["top_gene", "top_gene_share"]].tolist() == ["G00003", hits[3] / hits.sum()]
    assert tables["oncoprint"].iloc[0][["gene", "cluster"]].tolist() == ["G00003", 2]
    assert (tables["oncoprint_cells"]["gene"] == "G00003").sum() == driven[:, 3].sum()


def test_the_tests_are_scipys_on_those_who_were_sequenced():
    rng = np.random.default_rng(1)
    values = passengers(rng, np.full(150, 3))
    values[:, 30] = rng.random(150) < np.where(CLUSTERS == 1, 0.6, 0.2)
    values[::7], values[1::10, 30] = np.nan, np.nan

    tables = described(values)[0]

    inside, outside = (values[side, 30] for side in (CLUSTERS == 1, CLUSTERS != 1))
    counts = [[(side == 1).sum(), (side == 0).sum()] for side in (inside, outside)]
    row = tables["mutation_enrichment"].query("gene == 'G00030' and cluster == 1").iloc[0]
    expected = stats.fisher_exact(counts, alternative="greater")
    assert (row["odds_ratio"], row["p_value"]) == pytest.approx(tuple(expected))
    sequenced = np.arange(150) % 7 > 0
    shares = [np.nanmean(values[sequenced & (n == CLUSTERS), 20:40], axis=1) for n in (1, 2, 3)]
    rows = tables["pathway_burden"].query("pathway == 'S20'")
    assert rows[["statistic", "p_value"]].iloc[0].tolist() == pytest.approx(stats.kruskal(*shares))
    np.testing.assert_allclose(rows["mean_share"], [part.mean() for part in shares])
    assert tables["mutation_burden"]["mutated_genes"].notna().tolist() == sequenced.tolist()


def test_a_list_of_variants_gives_their_classes_and_the_burden_per_megabase():
    values = np.zeros((150, 2))
    values[:6, 0], values[149] = 1, np.nan
    cohort = cohort_of(mutations=values)
    classes = ["Missense"] * 5 + ["Nonsense", "Missense", "Frameshift"]
    samples = [*cohort.samples[:6], *cohort.samples[:2]]
    variants = pd.DataFrame({"sample": samples, "feature": 0, "variant_class": classes})
    cohort.assays["mutations"] = replace(
        cohort.assays["mutations"], variants=variants, territory=0.5
    )

    tables = mutations(cohort, "mutations", CLUSTERS, 0).tables

    expected = ["Missense", "Multiple", "Missense", "Missense", "Missense", "Nonsense"]
    assert tables["oncoprint_cells"]["variant_class"].tolist() == expected
    rates = tables["mutation_burden"]["per_megabase"]
    np.testing.assert_array_equal(rates[[0, 2, 6, 149]], [4, 2, 0, np.nan])


def test_genes_that_cut_noise_into_clusters_are_never_called_significant():
    noise = (np.random.default_rng(0).random((150, 12)) < 0.3) * 1.0
    forced = clusters_of(cohort_of(mutations=noise), method="pca", k=2, permutations=0)

    tables, summary = described(noise, forced, structured=False)

    assert tables["mutation_enrichment"]["burden_q_value"].min() < 0.05
    assert tables["mutation_enrichment"]["descriptive"].all()
    assert summary["enriched"] == {}
