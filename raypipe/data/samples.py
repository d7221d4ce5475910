"""Sample identifiers: barcodes, kinds of tissue, and one spelling for each sample across files."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from string import ascii_uppercase
from unicodedata import normalize

import numpy as np
import pandas as pd

from raypipe.io.delimited import label_key

_BARCODE = re.compile(
    r"(?i)^(?P<patient>TCGA[-._ ][A-Z0-9]{2}[-._ ][A-Z0-9]{4}|TARGET[-._ ]\d\d[-._ ][A-Z0-9]{4,})"
    r"(?:[-._ ](?P<tissue>\d\d)[A-Z]?(?:[-._ ].*)?)?$"
)
PRIMARY, LATER = 1, 100
"""The rank of a primary tumour, and that above which a tumour is a recurrence or metastasis."""

_PRIMARY_TISSUES = (1, 3, 9)
# Kinds of tissue, as `label_key` spells them.
_BESIDE = r"(non|para|peri)(tumou?r|cancer|carcinom|neoplas|malig)"
_NORMAL_TISSUE = (
    r".*(solidtissue|blood(derived)?|bonemarrow|buccalcell|ebvimmortalized|adjacent|matched|paired)"
    r"normal.*|(normal|healthy|control|benign)(adjacent|solid)?(tissue|mucosa|blood|donor|control).*"
    r"|normaladjacent.*|(tumou?r|benign)?adjacent(tissue|mucosa|benign|healthy|non.*)?"
    rf"|({_BESIDE}).*(tissue|mucosa)|normalgewebe|gesundesgewebe|tissu(normal|sain)"
    r"|(tejido|tecido|tessuto)(normale?|sano)|癌旁.*|正常组织"
)
_NORMAL = (
    r"(?!.*(like|kary|cytogen)|tumou?rnormal)(normal.*|.*(?<!ab)normal)|healthy.*|control|ctrl|n|nat"
    rf"|nt|germline|{_BESIDE}.*|gesund|kontrolle|sain|sano|normaal|正常"
)
_LATER = r".*(metasta|métasta|metásta|recurr|relaps|rezidiv|récidiv|recidiv|xenograft).*|met|tm|tr"
_TUMOUR = (
    r".*(tumou?r|tumeur|cancer|cáncer|carcinom|karzinom|malignan|primary|primär|leuka?emia|肿瘤|癌).*"
    rf"|.*omas?|t|tp|{_LATER}"
)
_MARKER = r"(?<![^\W\d_])(?:{})(?![^\W\d_])"


def parse_barcodes(names: Iterable[str]) -> pd.DataFrame:
    """Return each name as typed, its `sample` (for a barcode, the patient) and what it is.

    `normal` marks normal tissue and controls. Of a patient's tumours, the one with the lowest
    `rank` is kept: a primary tumour before a recurrence or metastasis. `tissue` is NaN where the
    name does not tell.
    """
    typed = _as_list(names)
    parsed = list(map(_parse, typed))
    tissue = np.array([tissue for _, tissue in parsed], float)
    patient = np.array([patient for patient, _ in parsed], object)
    code = np.nan_to_num(tissue, nan=PRIMARY)
    controls = np.array([name.startswith("TARGET-00-") for name in patient], bool)
    return pd.DataFrame(
        {
            "typed": np.array(typed, object),
            "sample": np.where(patient != "", patient, np.array(typed, object)),
            "barcode": patient != "",
            "normal": ((code >= 10) & (code <= 29)) | controls,
            "rank": np.where(np.isin(code, _PRIMARY_TISSUES), code, code + LATER),
            "tissue": tissue,
        }
    )


def _as_list(names: Iterable[str]) -> list[str]:
    return names.tolist() if hasattr(names, "tolist") else list(names)


def _parse(name: str) -> tuple[str, float]:
    """Return a barcode's patient and code of tissue; empty and NaN for what the name lacks."""
    if not (found := _BARCODE.match(name)):
        return "", np.nan
    return re.sub("[._ ]", "-", found["patient"].upper()), float(found["tissue"] or np.nan)


def tissue_kinds(descriptions: pd.Series) -> pd.Series:
    """Return what each description says: "normal tissue", "normal", "later", "tumour" or "".

    A bare "normal" may as well be a karyotype or a subtype; "later" is a tumour after the primary.
    """
    kinds = {"normal tissue": _NORMAL_TISSUE, "normal": _NORMAL, "later": _LATER, "tumour": _TUMOUR}

    def kind(text: str) -> str:
        key = label_key(text.rpartition(": ")[2])  # GEO writes "tissue: normal".
        return next((name for name, pattern in kinds.items() if re.fullmatch(pattern, key)), "")

    return descriptions.map({text: kind(text) for text in descriptions.dropna().unique()}).fillna(
        ""
    )


def named_normal(names: pd.Index) -> np.ndarray:
    """Tell which names mark normal tissue, given three pairs such as P1_N and P1_T, or P1."""
    normal, tumour = (
        "(?i)" + _MARKER.format("n|nat|norm|normal|adj|adjacent"),
        "t|tum|tumou?r|ca|cancer",
    )
    marked = np.array(names.str.contains(normal), bool)
    if marked.sum() < 3:
        return marked & False
    stems = names.str.replace(f"{normal}|{_MARKER.format(tumour)}", "", regex=True).map(label_key)
    # Wells, centres and other lettered series have an N too, beside letters other than T.
    lettered = names[marked & ~names.str.contains("(?i)nat|norm|adj")][:50]
    series = (
        sum(
            lettered.str.replace(normal, letter, regex=True).isin(names).any()
            for letter in set(ascii_uppercase) - {"N", "T"}
        )
        >= 2
    )
    return marked & (stems[marked].isin(stems[~marked]).sum() >= 3 and not series)


def loose_keys(names: Iterable[str]) -> pd.Index:
    """Reduce names to what survives R's `make.names`, a spreadsheet and a change of case."""
    return pd.Index(list(map(_loose_key, _as_list(names))), dtype=object)


@lru_cache(maxsize=2**17)  # Every file of a study repeats the same names.
def _loose_key(name: str) -> str:
    key = re.sub(r"[-._\s]", "-", normalize("NFKC", _parse(name)[0] or name).casefold())
    return re.sub(r"^0*(\d+)(?:-0)?$", r"\1", re.sub(r"^x(?=\d)", "", key))


@dataclass(frozen=True)
class SampleIndex:
    """The samples of a cohort, which can be looked up under other spellings.

    `spellings` gives the sample for names that no rule derives, such as `Audit.spellings`.
    """

    names: pd.Index
    spellings: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def _by_key(self) -> pd.Series:
        keys = loose_keys(self.names)
        return pd.Series(np.arange(len(keys)), keys)[~keys.duplicated(keep=False)]

    def locate(self, typed: Iterable[str]) -> np.ndarray:
        """Return the position of each name of one file, or -1.

        A loose match counts only where it is the only one on both sides.
        """
        own = set(self.names.tolist()) if self.spellings else set()
        spelt = (
            name if name in own else self.spellings.get(name, name) for name in _as_list(typed)
        )
        given = pd.Index([_parse(name)[0] or name for name in spelt], dtype=object)
        positions = self.names.get_indexer(given)
        if (positions >= 0).all():
            return positions
        keys = loose_keys(given)
        loose = self._by_key.reindex(keys, fill_value=-1).to_numpy()
        alone = pd.Series(given).groupby(keys.to_numpy()).transform("nunique").to_numpy() == 1
        return np.where(positions >= 0, positions, np.where(alone, loose, -1))


def among(values: pd.Series, names: Iterable[str]) -> pd.Series:
    """Tell which values are among the names: as typed or, where no value is, spelt loosely."""
    typed, known = pd.Index(list(names), dtype=object), values.dropna()
    found = known.isin(typed) | loose_keys(known).isin(loose_keys(typed[~typed.isin(known)]))
    return found.reindex(values.index, fill_value=False)


def unite(assays: Iterable[pd.Index]) -> SampleIndex:
    """Return all samples of the assays, each under its least mangled spelling, sorted."""
    table = pd.concat(pd.DataFrame({"name": names, "assay": i}) for i, names in enumerate(assays))
    codes, distinct = pd.factorize(table["name"])
    table["key"] = loose_keys(distinct)[codes]
    # Names that one file tells apart are different samples, however alike they look.
    clashes = table["key"][table.duplicated(["key", "assay"]).to_numpy()]
    table["key"] = table["key"].where(~table["key"].isin(clashes), "\0" + table["name"])
    table = table.drop_duplicates(["name", "key"])
    table["mangled"] = table["name"].str.count(r"\.|^X\d")
    table["short"] = -table["name"].str.normalize("NFC").str.len()
    best = table.sort_values(["mangled", "short", "name"]).drop_duplicates("key")
    return SampleIndex(pd.Index(sorted(best["name"]), name="sample"))
