"""Tests of whether values differ between groups, exact or by permutation where groups are small.

Each test uses its textbook distribution where that holds, else an exact or Monte Carlo one. Draws
stop early, after Besag and Clifford (1991): only a small p-value needs all of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, sparse
from scipy.special import chdtrc, fdtrc, gammaln, ndtr, ndtri, stdtr

from raypipe.stats.matching import equal_rows
from raypipe.stats.ranks import q_values
from raypipe.stats.scaling import directions, standardise

ENOUGH = 100
"""This many draws as extreme as the data give a p-value to within a tenth of itself."""

_BLOCK_ELEMENTS = 1 << 20
MIN_EXPECTED = 5
DRAWS = 9999
_RESOLUTION = 1e-14
MAX_CORRELATED = 500
"""This many patients give a gene set's variance to within about 6%."""


def monte_carlo(
    observed: np.ndarray | float,
    draw: Callable[[int, np.ndarray], np.ndarray],
    *,
    limit: int,
    elements: int,
    enough: int = ENOUGH,
) -> np.ndarray:
    """Return (b + 1) / (B + 1) for each statistic, where b of B null draws are as large.

    Parameters
    ----------
    draw
        Takes a number of draws and the positions of the undecided statistics, and returns their
        null values, shape ``(n_draws, n_undecided)``.
    limit
        The most draws.
    elements
        The size of the working arrays for one draw, which sets how many are made at once.
    """
    observed = np.atleast_1d(observed)
    as_large, made = np.zeros((2, len(observed)))
    undecided, done = np.arange(len(observed)), 0
    while len(undecided) and done < limit:
        size = min(max(done, 2 * enough), max(1, _BLOCK_ELEMENTS // elements), limit - done)
        bound = observed[undecided] - 1e-8 * (1 + np.abs(observed[undecided]))
        as_large[undecided] += (draw(size, undecided).reshape(size, -1) >= bound).sum(axis=0)
        made[undecided] = done = done + size
        undecided = undecided[as_large[undecided] < enough]
    return (as_large + 1) / (made + 1)


def shuffles(values: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `size` permutations of `values`, one in each row."""
    return rng.permuted(np.tile(values, (size, 1)), axis=1)


class Test(NamedTuple):
    """A test's name and result. `effect` runs from 0 to 1, and is corrected for its bias."""

    test: str
    n: int
    statistic: float
    effect: float
    p_value: float


class Between(NamedTuple):
    """For each column: the statistic, its p-value and whether that came from permutations."""

    statistic: np.ndarray
    p_value: np.ndarray
    permuted: np.ndarray


def contingency(groups: np.ndarray, levels: np.ndarray, rng: np.random.Generator) -> Test:
    """Test two categorical variables for independence. The effect is Cramér's V (Bergsma 2013)."""
    from scipy import stats  # Slow to import.

    counts = stats.contingency.crosstab(groups, levels).count
    rows, columns, n = counts.sum(axis=1), counts.sum(axis=0), len(groups)
    expected = np.outer(rows, columns) / n

    def pearson(tables: np.ndarray) -> np.ndarray:
        return ((tables - expected) ** 2 / expected).sum(axis=(-2, -1))

    statistic, freedom = float(pearson(counts)), (len(rows) - 1) * (len(columns) - 1)
    if expected.min() >= MIN_EXPECTED:
        name, p_value = "chi-squared", stats.chi2.sf(statistic, freedom)
    elif freedom == 1:
        name, p_value = "Fisher's exact", stats.fisher_exact(counts).pvalue
    else:
        tables = stats.random_table(rows, columns, seed=rng)
        name = "chi-squared, Monte Carlo"
        (p_value,) = monte_carlo(
            statistic, lambda size, _: pearson(tables.rvs(size)), limit=DRAWS, elements=counts.size
        )
    side = min(counts.shape) - 1
    squared = (statistic / n - freedom / (n - 1)) / max(side - side**2 / (n - 1), 1e-12)
    return Test(name, n, statistic, float(np.clip(squared, 0, 1) ** 0.5), float(p_value))


def anova(groups: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> Test:
    """Compare the groups' means by a one-way ANOVA. The effect is ε, the root of adjusted R²."""
    n, k = len(groups), len(np.unique(groups))
    found = between_groups(groups, values[:, None], rng)
    explained = min(found.statistic[0] / (n - 1), 1 - 1e-12)
    f = explained / (k - 1) / (1 - explained) * (n - k)
    effect = max(1 - (1 - explained) * (n - 1) / (n - k), 0) ** 0.5
    if found.permuted[0]:
        return Test("ANOVA, permutation", n, f, effect, found.p_value[0])
    return Test("ANOVA", n, f, effect, fdtrc(k - 1, n - k, max(f, 0)))


def kruskal_wallis(
    groups: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
    strata: np.ndarray | None = None,
) -> Between:
    """Compare the ranks in each column between groups; with `strata`, only within those."""
    from scipy.stats import rankdata

    return between_groups(groups, rankdata(values, axis=0), rng, strata)


def between_groups(
    groups: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
    strata: np.ndarray | None = None,
) -> Between:
    """Test each column's sums over the groups against their permutation within strata.

    The statistic is Sᵀ V⁻ S, for the centred sums S and their exact covariance V. It follows χ² if
    every sum is near normal, which is taken to need a group of `MIN_EXPECTED` times the column's
    kurtosis. For a rare 0 or 1 that is the usual rule of five expected counts.
    """
    strata = np.zeros(len(groups), int) if strata is None else strata
    order = np.argsort(strata, kind="stable")
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    codes = np.unique(groups, return_inverse=True)[1][order]
    k = codes.max() + 1

    def means(columns: np.ndarray) -> np.ndarray:
        return np.add.reduceat(columns, starts) / sizes[:, None]

    centred = standardise(values.astype(float))[order]
    centred -= np.repeat(means(centred), sizes, axis=0)
    squares = centred**2
    second, fourth = means(squares), means(squares**2)
    shares = means(np.eye(k)[codes])
    spread = shares[:, :, None] * (np.eye(k) - shares[:, None])
    spread *= (sizes**2 / np.maximum(sizes - 1, 1))[:, None, None]
    second[second < 1e-18] = 0
    covariance = np.tensordot(second.T, spread, 1)
    inverse = np.linalg.pinv(covariance, rtol=1e-9, hermitian=True)
    freedom = np.rint(np.einsum("cij,cji->c", inverse, covariance))

    def statistics(arranged: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        members = (arranged[:, None] == np.arange(k)[:, None]).reshape(-1, len(codes))
        sums = (members @ centred[:, columns]).reshape(len(arranged), k, -1).transpose(2, 0, 1)
        return np.vecdot(sums @ inverse[columns], sums).T

    statistic = statistics(codes[None], slice(None))[0]
    p_value = chdtrc(freedom.clip(1), statistic.clip(0))
    weights = shares * sizes[:, None] * ((shares < 1) | (len(sizes) == 1))
    permuted = (MIN_EXPECTED * (fourth.T @ weights) > (second.T @ weights) ** 2).any(axis=1)
    permuted &= freedom > 0
    sparse = np.flatnonzero(permuted)

    def draw(size: int, undecided: np.ndarray) -> np.ndarray:
        arranged = np.hstack([shuffles(part, size, rng) for part in np.split(codes, starts[1:])])
        return statistics(arranged, sparse[undecided])

    elements = k * max(len(codes) // 4, len(sparse))
    p_value[sparse] = monte_carlo(statistic[sparse], draw, limit=DRAWS, elements=elements)
    return Between(statistic, p_value, permuted)


def fisher_greater(
    observed: ArrayLike, members: ArrayLike, marked: ArrayLike, total: ArrayLike
) -> np.ndarray:
    """Return Fisher's one-sided p-value for `observed` marked members. Arguments broadcast."""
    from scipy.stats import hypergeom

    cases = np.stack(np.broadcast_arrays(observed, total, marked, members), axis=-1)
    # The tail is slow to sum, and most tables recur.
    first, kind, _ = equal_rows(cases.reshape(-1, 4))
    hits, *margins = cases.reshape(-1, 4)[first].T
    return hypergeom.sf(hits - 1, *margins).clip(0, 1)[kind].reshape(cases.shape[:-1])


def stratified_fisher(
    observed: np.ndarray, marked: np.ndarray, members: np.ndarray, total: np.ndarray
) -> np.ndarray:
    """Return the one-sided p-values of the exact Mantel-Haenszel test, down to 10⁻¹⁴.

    Given its margins, each stratum's count is hypergeometric. Their sum is their convolution.

    Parameters
    ----------
    observed
        Marked members over all strata, shape ``(n_tests,)``.
    marked, members, total
        Patients in each stratum, integers of shape ``(n_tests, n_strata)``.
    """
    log_factorial = gammaln(np.arange(total.max() + 1) + 1)

    def log_choose(n: np.ndarray, k: np.ndarray) -> np.ndarray:
        k, possible = k.clip(0, n), (k >= 0) & (k <= n)
        return np.where(
            possible, log_factorial[n] - log_factorial[k] - log_factorial[n - k], -np.inf
        )

    most = np.minimum(marked, members)
    lengths = 2 ** np.ceil(np.log2(most.sum(axis=1) + 2)).astype(int)
    p_values = np.empty(len(observed))
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        n_blocks = -(-len(alike) * length * total.shape[1] // _BLOCK_ELEMENTS)
        for tests in np.array_split(alike, min(n_blocks, len(alike))):
            count = np.arange(most[tests].max() + 1)
            m, n, everyone = (part[tests, :, None] for part in (marked, members, total))
            chances = np.exp(
                log_choose(m, count) + log_choose(everyone - m, n - count) - log_choose(everyone, n)
            )
            summed = fft.irfft(fft.rfft(chances, length).prod(axis=1), length)
            p_values[tests] = (summed * (np.arange(length) >= observed[tests, None])).sum(axis=1)
    return p_values.clip(_RESOLUTION, 1)


def burden_strata(burden: np.ndarray) -> np.ndarray:
    """Bin counts so that those of a bin differ by a factor of 1.5, or less in a large cohort.

    Genes' mutations are independent of a tumour's mutation rate given its total, themselves
    included, so a test within these bins is free of that rate.
    """
    width = min(np.log(1.5), 1.25 * len(burden) ** -0.25)
    return np.unique(np.floor(np.log(burden.clip(0.1)) / width), return_inverse=True)[1]


def unit_columns(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a part of `values` with each column in a row, centred and of length 1. Gaps are 0."""
    return directions(np.nan_to_num(standardise(values[np.ix_(rows, columns)]).T, copy=False))


def evenly(rows: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Return at most `MAX_CORRELATED` of `rows`, spread evenly along the order of ``by[rows]``."""
    return rows[np.argsort(by[rows], kind="stable")][:: -(-len(rows) // MAX_CORRELATED)]


def variance_inflation(
    unit: np.ndarray, contrast: np.ndarray, sets: sparse.csr_array, statistics: np.ndarray
) -> np.ndarray:
    """Return by how much correlated features raise the variance of each set's sum of statistics.

    This is CAMERA's factor 1 + (m − 1) ρ (Wu and Smyth 2012), for the mean correlation ρ of the
    residuals of a set's m genes. Only sampling error is correlated so. It has a variance of 1, so
    where real differences spread the statistics further, ρ is divided by their variance.

    Parameters
    ----------
    unit
        From `unit_columns`, shape ``(n_features, n_samples)``.
    contrast
        What the features were tested against, such as membership of a cluster.
    sets
        The weight of each feature in each set's sum. A set's weights add up to its genes.
    """
    axis = directions((contrast - contrast.mean())[None]).astype(unit.dtype)[0]
    along = unit @ axis
    scaled = sets.multiply(1 / np.sqrt((1 - along**2).clip(1e-4))).tocsr().astype(unit.dtype)
    noise = np.square(scaled @ unit).sum(axis=1, dtype=float) - np.square(scaled @ along)
    spread = max(float(np.nanvar(statistics, ddof=1)), 1)
    return ((noise + (spread - 1) * sets.power(2).sum(axis=1)) / spread / sets.sum(axis=1)).clip(1)


def camera(
    statistics: np.ndarray, sets: sparse.csr_array, inflation: np.ndarray, freedom: float
) -> tuple[np.ndarray, np.ndarray]:
    """Test each set's mean statistic against that of the other genes, as limma's `cameraPR` does.

    Returns
    -------
    The t statistics and their two-sided p-values.
    """
    n, inside = len(statistics), sets.sum(axis=1)
    gap = (sets @ statistics / inside - statistics.mean()) * n / (n - inside)
    pooled = (n * statistics.var() - gap**2 * inside * (n - inside) / n) / (n - 2)
    t = gap / np.sqrt(pooled.clip(1e-24) * (inflation / inside + 1 / (n - inside)))
    return t, 2 * stdtr(min(freedom, n - 2), -np.abs(t))


class Enrichment(NamedTuple):
    """For each set: its genes in the background and in the list, and Fisher's one-sided test."""

    size: np.ndarray
    overlap: np.ndarray
    expected: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray


def over_representation(
    sets: sparse.csr_array, listed: np.ndarray, inflation: np.ndarray | float = 1.0
) -> Enrichment:
    """Test the `listed` genes against `sets`, 0 or 1 of shape ``(n_sets, n_background_genes)``.

    As a z-score, the evidence for a set is divided by the root of its variance's `inflation`.
    """
    sizes, overlap = sets.sum(axis=1), sets @ listed.astype(int)
    p_values = fisher_greater(overlap, sizes, listed.sum(), len(listed))
    p_values = np.maximum(p_values, ndtr(ndtri(p_values.clip(1e-300)) / np.sqrt(inflation)))
    return Enrichment(sizes, overlap, sizes * listed.mean(), p_values, q_values(p_values))
