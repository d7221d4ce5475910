"""Gene sets, from a GMT file, a published collection or a dictionary."""

from collections.abc import Mapping, Sequence

import pandas as pd

from raypipe.data import files
from raypipe.data.audit import Audit
from raypipe.data.reference import obtain
from raypipe.data.tables import open_table, read_columns
from raypipe.errors import InputError

_COLUMNS = {
    "set": ("pathway", "set", "gene set", "gs_name", "term", "source"),
    "gene": ("gene", "gene symbol", "symbol", "target"),
}


def read_gene_sets(
    source: files.Source | Mapping[str, Sequence[str]], audit: Audit
) -> pd.DataFrame:
    """Return the columns ``set`` and ``gene``, with genes as they are typed."""
    if isinstance(source, Mapping):
        return _as_pairs(source, "gene_sets")
    file = obtain(source, audit, purpose="score pathways")[0]
    if isinstance(file, str) and files.extension(file) in (".gmt", ".txt", ""):
        return _as_pairs(_read_gmt(file), files.describe(file))
    with open_table(file) as table:
        return read_columns(table, _COLUMNS, required=list(_COLUMNS))


def _as_pairs(sets: Mapping[str, Sequence[str]], name: str) -> pd.DataFrame:
    pairs = pd.Series(dict(sets), dtype=object).explode().dropna()
    if pairs.empty:
        raise InputError(
            f"{name}: there are no gene sets. Each line of a GMT file holds a name, a description "
            "and then the genes, separated by tabs."
        )
    return pd.DataFrame({"set": pairs.index, "gene": pairs.to_numpy()})


def _read_gmt(uri: str) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for line in filter(None, files.read_text(uri, limit=64 * 2**20).split("\n")):
        name, *cells = (cell.strip().strip('"') for cell in line.split("\t"))
        genes = sorted(set(cells[1:]) - {""})
        if genes and sets.setdefault(name, genes) != genes:
            raise InputError(
                f"{files.redact(uri)}: two different gene sets are named {name!r}. Rename one."
            )
    return sets
