"""Tell measurements from other numbers in an assay's table: annotation, statistics, outcomes."""

import re
import warnings
from collections.abc import Iterable, Mapping
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raypipe.config.kinds import KINDS
from raypipe.config.study import AssayInput, Inputs
from raypipe.data.annotation import spell
from raypipe.data.clinical import Clinical
from raypipe.data.samples import loose_keys, tissue_kinds
from raypipe.data.scales import LARGEST_LOG
from raypipe.errors import InputError
from raypipe.io.audit import Audit
from raypipe.io.delimited import label_key
from raypipe.io.matrix import ANNOTATION, FEATURE_HEADERS, Matrix
from raypipe.io.numbers import matching
from raypipe.io.spill import value_range
from raypipe.notes import listing, note
from raypipe.stats.scaling import standardise

# What a header may say that a column holds. In these patterns a space is any separator or none.
# Levels of a feature, from the most to the least preferred:
_LEVELS = (
    "ratio [hm] [lm] normali[sz]ed", "ratio [hm] [lm]", "(max )?lfq",
    "reporter intensity corrected", "abundances? normali[sz]ed|normali[sz]ed abundances?",
    "betas?", "m values?", "(read )?counts?|(num )?reads|unstranded", "tpm", "[fr]pkm( uq)?",
    "[cr]pm|per million( mirna mapped)?",
    "intensit(y|ies|ät|é|e|at)|intensidad|abundances?|quantity|signal|area|expr(ession|s)?", "ibaq",
    "log2? r( ratio)?|(log2? )?ratios?|values?|levels?|conc(entration)?|npx|log2|raw",
    "spectral counts?|spc", "z scores?",
)  # fmt: skip
# One of two signals, neither of which is the level:
_CHANNELS = (
    "signal (a|b|red|grn|green)|(un)?meth(ylated)? (signal|intensity)|(un)?methylated|unmeth"
)
# Statistics of a measurement:
_STATISTICS = (
    "det(ection)? p( val(ue)?s?| wert)?|detection|[pq] (val(ue)?s?|wert)|(valeur|valor|valore) p"
    "|fdr|poobah|n beads( [ab])?|bead (std err|stdev|num)( [ab])?|n arrays|array stdev"
    "|std (dev|err)|peptides|psms?|(ms ms|ratio( h l)?|abundances?|reporter intensity) counts?"
    "|sequence coverage|(ratio( h l)? )?variability|abs call|eff(ective)? length"
)
# The same, in words that count only at the end of a header, as a sample's name may start with one:
_SHORT_STATISTICS = "sd|sem?|stdev|cv|call|flags?|cov(erage)?|depth|qc|quality|length|baf|error"
_QUALIFIERS = (
    "avg|average|mean|normali[sz]ed|corrected|scaled|grouped|expected|est(imated)?|unique"
    "|unshared|razor|total (?=spec|int|pep|count|read)|pg|protein|ms[12]|top3"
    "|peak|adj(usted)? (?=p)"
)
_SUMMARY = (
    r"(row|grand|base|overall)?(means?|median|average|avg|sums?|total|var(iance)?|min|max)"
    r"(expr\w*|values?|counts?|reads|intensity|signal|beta|[tc]pm|fpkm|log\w*|all|tumou?r|of\w+)?"
    r"|sd|se|std(ev)?|cv|mad|iqr|mittelwert|summe|moyenne|somme|media|promedio|aveexpr|logcpm"
    r"|(abs)?(log2?)?(fc|foldchange)|lfcse|stat|[tbfpqn]|padj|adjpval(ue)?|pep|mw|pi|rt|mz|mass|gc"
    r"|score|rank|index|pos(ition)?|width|size|charge|coverage"
)
_CONTROL = r"(qc|pool(ed)?|blank|empty|bridge|ref(erence)?|refint|intref)(qc|pool|sample)?\d*"
_ROW_STATISTIC = "means?|median?|max|min|sum|sd|mad"
# Those of the above that may as well be a patient's initials, a cell line or "refractory":
_ALSO_A_NAME = rf"{_ROW_STATISTIC}|[a-z]{{1,2}}|pep|ref\d*"
# Names of clinical columns that are no gene's symbol, as `label_key` spells them.
_PART = "time|event|status|stat|cens|censor|days|mo|months?|years?"
_OUTCOME = (
    rf"(os|pfs|pfi|dfs|dfi|dss|rfs|dmfs)({_PART})?|(efs|ttp|ttr|fu)({_PART})|followup({_PART})?"
    rf"|(overall|(progression|disease|relapse|event)free)?surv(ival)?({_PART})?|daysto\w+|time"
    r"|vitalstatus|event|status|dead|death|deceased|censor(ed)?|relapse|recurrence|outcome|response"
)
_PATIENT_FACT = (
    r"age(at\w+|years)?|sex|gender|(tumou?r|ajcc|figo|pathologic)?(stage|grade)|bmi|(tumou?r)?purity"
    r"|ploidy|batch|plate|site|cent(er|re)|subtype|class|label|cluster|group|pam50|cms|msi|tmb"
)
_SYMBOL = r"[A-Z][A-Z0-9-]+|[A-Z]\w*\d\w*"
# Such names that may as well be those of a gene or a protein, as AGE and DSS are:
_ACRONYM = "[A-Z]{2,4}"
_PROBE_ROWS = 2_000
_MIN_PEERS, _MIN_ROWS, _MAX_MEASURES, _GLANCE, _MIN_EVENTS = 8, 20, 10, 12, 5


def _spaced(pattern: str) -> str:
    return pattern.replace(" ", r"[\W_]*")


_CORE = _spaced("|".join([_STATISTICS, _CHANNELS, *_LEVELS]))
_WORDS = rf"(?:(?:{_CORE}|{_spaced(_QUALIFIERS)})[\W_]*){{1,5}}"
_SHORT = rf"(?:{_SHORT_STATISTICS})[\W_]*"
_ANY = f"(?i){_CORE}|{_SHORT}"
_SUFFIX = r"(?i)(?P<stem>|.*?[^\W_][)\]]?)(?:^|[\W_]+)(?P<measure>{})"
_PREFIX = r"(?i)(?P<measure>{})(?<=[\W_])(?P<stem>[^\W_].*)"
_HEADERS = (
    _SUFFIX.format(f"{_WORDS}(?:{_SHORT})?"),
    _PREFIX.format(_WORDS),
    _SUFFIX.format(_SHORT),
)
_UNKNOWN, _CHANNEL, _SHORT_STATISTIC, _STATISTIC = range(len(_LEVELS), len(_LEVELS) + 4)


def split_header(header: str) -> tuple[str, str]:
    """Return "P1" and "LFQ intensity" for "LFQ intensity P1". Either part may be empty."""
    for pattern in _HEADERS if len(header) < 200 and re.search(_ANY, header) else ():
        if (found := re.fullmatch(pattern, header)) and re.search(_ANY, found["measure"]):
            return found["stem"], found["measure"].strip(" ._-:")
    return header, ""


def preference(measure: str) -> tuple[int, int]:
    """Return a key that sorts measures from the best level to mere statistics."""
    classes = {_STATISTIC: _STATISTICS, _CHANNEL: _CHANNELS, len(_LEVELS) - 2: _LEVELS[-2]}
    if re.search(rf"(?i)(^|[\W_]){_SHORT}$", measure) and "sequence" not in measure.lower():
        return _SHORT_STATISTIC, 0
    for rank, pattern in [*classes.items(), *enumerate(_LEVELS)]:
        if re.search(_spaced(pattern), measure, re.IGNORECASE):
            return rank, len(measure)
    return (_UNKNOWN if measure else -1), len(measure)


def best_measure(measures: list[str], spec: AssayInput) -> str:
    """Return the preferred measure, or the one that the assay's `scale` names."""
    named = [m for m in measures if spec.scale.removesuffix("s") in label_key(m) != ""]
    return min(
        named if named and len(spec.scale) > 1 else measures, key=lambda m: (preference(m), m)
    )


def sample_columns(
    name: str, spec: AssayInput, matrix: Matrix, known: pd.Index, shared: pd.Index, audit: Audit
) -> pd.Series:
    """Return the sample of each column that holds one, by the column's position.

    `known` are the `loose_keys` of the names that the study and its clinical table take for
    samples, and `shared` those of the other assays' columns.
    """
    if matrix.measure_chosen:
        return pd.Series(matrix.columns)
    table = pd.DataFrame({"stem": matrix.columns, "measure": "", "typed": matrix.columns})
    if (worded := matching(pa.array(matrix.columns, pa.string()), _ANY)).any():
        table.loc[worded, ["stem", "measure"]] = list(map(split_header, matrix.columns[worded]))
    table["known"] = loose_keys(matrix.columns).isin(known)
    # Two columns that the study knows as samples are not two measures of one.
    apart = table["known"].groupby(table["stem"]).transform("sum") > 1
    apart |= (table["measure"].str.lower() == "beta") & KINDS[spec.kind].abundance
    table.loc[apart, "stem"], table.loc[apart, "measure"] = table["typed"], ""
    # Any words that recur beside the name of a measure's sample are another measure.
    stems = table["stem"][(table["measure"] != "") & ~table["stem"].str.isdecimal()]
    if len(stems):
        bare = (table["measure"] == "") & ~table["known"] & ~table["typed"].isin(stems)
        found = _recurring_words(table["typed"][bare], stems)
        table.loc[found.index, ["stem", "measure"]] = found
    kept, chosen = _one_measure(name, spec, table, matrix.name)
    if (~table.index.isin(kept.index)).any():
        others = table["typed"].drop(kept.index)
        finding = note("columns_not_samples", n=len(others), values=others)
        audit.note("Dropped", note("about_assay", assay=name, finding=finding))
    if chosen:
        audit.note("Assays", note("measure_chosen", assay=name, values=chosen))
    strays = _is_about_features(kept) & ~kept["known"]
    strays &= not strays.all()
    if (doubtful := strays & _is(kept["typed"].map(label_key), _ALSO_A_NAME)).any():
        strays[doubtful] = _are_no_samples(kept[doubtful], kept[~strays], matrix).to_numpy()
    if spec.measure is None and not KINDS[spec.kind].binary:
        strays[~strays] = _strays(name, kept[~strays], matrix, shared).to_numpy()
    if strays.any():
        audit.warnings.append(note("stray_columns", assay=name, values=kept["typed"][strays]))
        kept = kept[~strays]
    if kept["stem"].equals(kept["typed"]) or not kept["stem"].is_unique or not kept["stem"].all():
        return kept["typed"]
    by_stem, by_header = (
        [loose_keys(kept[part]).isin(names).sum() for names in (known, shared)]
        for part in ("stem", "typed")
    )
    return kept["stem" if by_stem > by_header or (chosen and by_stem == by_header) else "typed"]


def _recurring_words(headers: pd.Series, stems: pd.Series | None = None) -> pd.DataFrame:
    """Split headers into a ``stem`` and a ``measure``: words that start or end three or more.

    The stem is one of `stems` or, without those, the stem or the whole of another header.
    """
    parts = [
        (at, *pair)
        for at, header in headers.items()
        for gap in re.finditer(r"[\W_]+", header[:200])
        for pair in permutations((header[: gap.start()], header[gap.end() :]))
        if re.fullmatch(r"\D+", pair[1]) and re.search(r"[^\W\d_]", pair[0])
    ]
    found = pd.DataFrame(parts, columns=["at", "stem", "measure"]).set_index("at")
    shared = found["stem"].isin(headers) | found["stem"].duplicated(keep=False)
    found = found[shared if stems is None else found["stem"].isin(stems)]
    found = found[found["measure"].map(found["measure"].value_counts()) >= 3]
    return found[~found.index.duplicated()]


def _several_measures(name: str, source: str, measures: Iterable[str]) -> InputError:
    return InputError(
        f"{source}: each sample has several columns ({listing(measures)}), and none is plainly the "
        f"level. Give a table of levels, such as beta values, or name the one to read in "
        f"`assays.{name}.measure`. If they are all samples, give them rows in the clinical table."
    )


def _one_measure(
    name: str, spec: AssayInput, table: pd.DataFrame, source: str
) -> tuple[pd.DataFrame, str]:
    """Return the columns of one measure, and its name if there was a choice."""
    if spec.measure is not None:
        return _named_measure(name, spec.measure, table, source), spec.measure
    ranks = table["measure"].map({m: preference(m)[0] for m in table["measure"].unique()})
    if (ranks == -1).all():
        return table, ""
    named = table["stem"] != ""
    paired = table["measure"].groupby(table["stem"]).transform("nunique") > 1
    paired &= named | ~named.any()
    # One pair among many samples is an accident of naming.
    if (
        4 * paired.sum() < len(table)
        and not table["measure"].str.contains("(?i)lfq|reporter").any()
    ):
        wanted = table["known"] | (named & (ranks != _STATISTIC)) | (ranks == _SHORT_STATISTIC)
        return (table[wanted] if wanted.any() else table), ""
    offered = table[(named | ~named.any()) & (paired | (ranks != -1))]
    measures = offered["measure"][offered["known"] if offered["known"].any() else slice(None)]
    best = best_measure(list(measures.unique()), spec)
    unknown = [measure for measure in measures.unique() if preference(measure)[0] == _UNKNOWN]
    if preference(best)[0] >= (_UNKNOWN if len(unknown) > 1 else _CHANNEL):
        raise _several_measures(name, source, measures.unique())
    own = (table["measure"] == best) & (named | ~named.any())
    return table[own | (table["known"] & ~paired)], best


def _named_measure(name: str, measure: str, table: pd.DataFrame, source: str) -> pd.DataFrame:
    exact = table[(table["measure"].map(label_key) == label_key(measure)) & (table["stem"] != "")]
    if len(exact):
        return exact
    words = _spaced(" ".join(re.findall(r"[^\W_]+", measure)))
    stems = table["typed"].str.replace(rf"(?i)[\W_]*{words}[\W_]*", "", n=1, regex=True)
    if (stems == table["typed"]).all():
        raise InputError(
            f"{source}: no header holds {measure!r}, which `assays.{name}.measure` names. The "
            f"headers are {listing(table['typed'])}."
        )
    return table.assign(stem=stems)[stems != table["typed"]]


def _is(texts: pd.Series, pattern: str) -> pd.Series:
    return pd.Series(matching(pa.array(texts, pa.string()), f"^({pattern})$"), texts.index)


def _is_about_features(table: pd.DataFrame) -> pd.Series:
    """Tell which headers describe or summarise the features, or name a control."""
    keys = table["typed"].map(label_key)
    found = _is(keys, ANNOTATION) | keys.isin(FEATURE_HEADERS)
    numbered, measured = table["typed"].str.contains(r"\d"), table["measure"] != ""
    if numbered[~found].mean() > 0.5:  # Among names without numbers, SD may be someone's initials.
        found |= _is(keys, _SUMMARY) & (~numbered | _is(keys, ".*log2.*"))
        if (share := measured[~found].mean()) > 0.5:
            shapes = table["stem"].str.replace(r"[^\W_]+", "a", regex=True)
            found |= ~measured & (~numbered | ((share > 0.9) & ~shapes.isin(shapes[measured])))
    controls = _is(keys, _CONTROL) | _is(table["stem"].map(label_key), _CONTROL)
    found |= controls & (controls.mean() < 0.25)
    return found


def _are_no_samples(suspects: pd.DataFrame, peers: pd.DataFrame, matrix: Matrix) -> pd.Series:
    """Settle headers such as Max or REF1 by their values or the clinical table, or refuse them."""
    rows = pd.DataFrame(matrix.values[:: max(1, len(matrix.rows) // _PROBE_ROWS)])
    own, others = rows[suspects.index], rows[peers.index[:: max(1, len(peers) // 200)]]
    found = pd.Series(False, suspects.index)
    if judged := len(rows) >= _MIN_ROWS and len(peers) >= _MIN_PEERS:
        found = _unlike(own, others, by_order=True) | _summarise(own, others)
    # A statistic of each row would have shown itself, but a reference sample looks like any other.
    sample = _is(suspects["typed"].map(label_key), _ROW_STATISTIC) & judged
    unsettled = ~found & ~sample
    if unsettled.any() and peers["known"].mean() < 0.9:
        raise InputError(
            f"{matrix.name}: {listing(suspects['typed'][unsettled])} may be samples, or else "
            "controls or statistics. Give samples a row in the clinical table, and list the others "
            "in `samples.skip`."
        )
    return found | unsettled


def _summarise(suspects: pd.DataFrame, peers: pd.DataFrame) -> pd.Series:
    """Tell which columns follow a statistic of each row more closely than any sample does."""
    columns = pd.concat([suspects, peers], axis=1)
    found = pd.Series(False, suspects.columns)
    for statistic in (peers.mean, peers.median, peers.max, peers.min, peers.std, peers.sum):
        apart = columns.sub(statistic(axis=1), axis=0).abs().mean()
        found |= apart[suspects.columns] < 0.6 * apart[peers.columns].quantile(0.1)
    return found


def _strays(name: str, table: pd.DataFrame, matrix: Matrix, shared: pd.Index) -> pd.Series:
    """Tell which columns are unlike the samples both in their header and in their values."""
    typed, strays = table["typed"], pd.Series(False, table.index)
    if len(matrix.rows) < _MIN_ROWS or table["known"].all():
        return strays
    rows = matrix.values[:: max(1, len(matrix.rows) // _PROBE_ROWS)]

    def unlike(suspects: pd.Index, peers: pd.Index, *, by_order: bool) -> pd.Series:
        found = _unlike(pd.DataFrame(rows[:, suspects]), pd.DataFrame(rows[:, peers]), by_order)
        return found.set_axis(suspects)

    # Words beside a shared name may stand for a visit, a tissue or an unknown kind of measure.
    words = _recurring_words(typed)
    words = words[~table["known"][words.index] & (tissue_kinds(words["measure"]) == "")]
    families = {word: part.index for word, part in words.groupby("measure")}
    plain = typed.index[typed.isin(words["stem"])]
    for word, own in families.items() if len(families) <= _MAX_MEASURES else ():
        if len(plain):
            strays[own] = unlike(own, plain, by_order=True).mean() > 0.8
        elif unlike(own, families[min(families)], by_order=False).mean() > 0.8:
            raise _several_measures(name, matrix.name, map(str, [min(families), word]))

    numbered = typed.str.contains(r"\d")
    shapes = typed.str.replace(r"[^\W_]+", "a", regex=True).where(numbered, "")
    peers = (shapes == shapes[~strays].mode().min()) & ~strays
    odd = ~peers & ~strays & (~numbered | typed.str.contains(r"[^\W\d_]{3} [^\W\d_]{3}"))
    odd &= ~table["known"] & ~typed.isin(typed[odd][loose_keys(typed[odd]).isin(shared)])
    if odd.any() and peers.sum() >= _MIN_PEERS:
        strays[odd] = unlike(typed.index[odd], typed.index[peers], by_order=True).to_numpy()
    return strays


def _unlike(suspects: pd.DataFrame, peers: pd.DataFrame, by_order: bool) -> pd.Series:
    """Tell which columns lie far outside the peers' level and spread, or order of features."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # About constants
        means, spreads = peers.mean(), peers.std()
        margin = 3 * spreads.median()
        unlike = ~suspects.mean().between(means.min() - margin, means.max() + margin)
        unlike |= ~suspects.std().between(spreads.min() / 5, spreads.max() * 5)
        if by_order:
            typical = peers.median(axis=1).rank()
            own, others = (columns.rank().corrwith(typical) for columns in (suspects, peers))
            unlike |= (own < 0.3) & (others.quantile(0.1) > 0.7)
    return unlike


def without_clinical_features(
    study: Inputs,
    matrices: Mapping[str, Matrix],
    columns: Mapping[str, pd.Series],
    clinical: Clinical,
    table: pd.DataFrame,
    genes: pd.Index,
    audit: Audit,
) -> tuple[dict[str, Matrix], pd.DataFrame]:
    """Return the matrices without clinical columns, and the clinical table without features.

    `columns` and `table` are those of `match_samples`; `genes` are identifiers known to be genes.
    """
    cleaned, whole = {}, table
    for name, matrix in matrices.items():
        spec = study.assays[name]
        recorded = whole.reindex(columns[name].index).set_axis(pd.Index(columns[name]))
        one_table = _is_one_table(spec, matrix, clinical, recorded)
        found = _clinical_rows(study, spec, matrix, recorded, genes, one_table)
        if found.all():
            raise InputError(
                f"{matrix.name}: it holds only clinical columns ({listing(matrix.rows)}). Give it "
                f"as `clinical`, or list those that are features in `assays.{name}.features`."
            )
        if found.any():
            audit.note(
                "Dropped", note("clinical_features", assay=name, variables=matrix.rows[found])
            )
            matrix = matrix.without_rows(found)
        if one_table:
            declared = table.columns.isin(study.clinical_columns)
            table = table.loc[:, declared | ~table.columns.isin(matrix.rows)]
        cleaned[name] = matrix
    return cleaned, table


def _is_one_table(
    spec: AssayInput, matrix: Matrix, clinical: Clinical, table: pd.DataFrame
) -> bool:
    """Tell whether the clinical table is the assay's own, or a copy of it."""
    shared = np.flatnonzero(matrix.rows.isin(table.columns))
    if 2 * len(shared) <= len(matrix.rows):
        return False
    if clinical.is_read_from(spec.path):
        return True
    # A clinical table may repeat a short panel's mutations, or grade each of its proteins.
    some = shared[:: max(1, len(shared) // _GLANCE)]
    copies = [_is_copy(matrix.values[row], _numbers(table[matrix.rows[row]])) for row in some]
    return not KINDS[spec.kind].alterations and 2 * sum(copies) > len(copies)


def _numbers(column: pd.Series) -> pd.Series:
    codes, distinct = column.factorize(use_na_sentinel=False)
    numbers = pd.to_numeric(distinct.astype(str).str.replace(",", "."), errors="coerce")
    return pd.Series(np.asarray(numbers, float)[codes], column.index).dropna()


def _in_step(rows: np.ndarray, recorded: pd.Series) -> np.ndarray:
    """Tell which rows hold the recorded values, in any unit or coding."""
    with np.errstate(invalid="ignore"):
        correlation = standardise(rows.T).T @ standardise(recorded.to_numpy(float)[:, None])[:, 0]
    return abs(correlation) > 0.999 * len(recorded)


def _is_copy(row: np.ndarray, recorded: pd.Series) -> bool:
    """Tell whether a row repeats a clinical column, which is indexed by the row's positions."""
    own = row[recorded.index]
    if np.isclose(own, recorded, rtol=1e-3).sum() > 0.9 * len(recorded):
        return True
    return len(recorded) >= _GLANCE and bool(_in_step(own[None], recorded)[0])


def _is_like_the_rest(matrix: Matrix, row: int, rest: np.ndarray, is_gene: bool) -> bool:
    """Tell whether a row's values are in the range of the `rest`, and are no codes or counts.

    Unless a table knows the row as a gene, they must be fractions, as logarithms would be.
    """
    own = matrix.values[row]
    low, high = value_range(matrix.values[rest[:: max(1, len(rest) // _PROBE_ROWS)]])
    outside = (own < 2 * low - high) | (
        own > min(2 * high - low, np.inf if is_gene else LARGEST_LOG)
    )
    measured = (own % 1 > 0).mean() > 0.5 or (is_gene and len(np.unique(own)) > _MIN_EVENTS)
    return bool(len(rest) and measured and not outside.any())


def _clinical_rows(
    study: Inputs,
    spec: AssayInput,
    matrix: Matrix,
    table: pd.DataFrame,
    genes: pd.Index,
    one_table: bool,
) -> np.ndarray:
    """Tell which rows hold clinical data. `table` is indexed by the columns of `matrix`."""
    traits, text = KINDS[spec.kind], pa.array(matrix.rows, pa.string())
    # Unicode's classes of letters are slow to compile.
    marks = r"[\W_]+" if pc.all(pc.string_is_ascii(text)).as_py() else r"[^\pL\pN]+"
    keys = pc.utf8_lower(pc.replace_substring_regex(text, marks, ""))
    declared = set(map(label_key, study.clinical_columns))
    outcomes = {label_key(h) for one in study.endpoints.values() for h in (*one.time, one.event)}

    # By name
    found, compared = matching(keys, f"^({_OUTCOME})$"), set(declared)
    found |= np.asarray(pc.is_in(keys, pa.array(outcomes, pa.string())))
    if traits.measures != "unknown":  # An assay of the kind `other` may be clinical on purpose.
        found |= matching(keys, f"^({_PATIENT_FACT})$")
        if not one_table:
            compared |= {label_key(h) for h in table if not re.fullmatch(_SYMBOL, str(h))}
        else:
            words = matching(text, r"^\D*\p{Ll}{3}\D*$")
            # They stand among gene symbols or IDs.
            found |= words & ((words | matching(text, r"^\p{Lu}\p{Ll}")).mean() < 0.25)
    rest = np.flatnonzero(~found)
    for row in np.flatnonzero(found & matching(text, f"^{_ACRONYM}$")):
        found[row] = not _is_like_the_rest(matrix, int(row), rest, matrix.rows[row] in genes)
        compared.add(label_key(matrix.rows[row]))

    # By value
    for header in (h for h in table if label_key(str(h)) in compared):
        key, recorded = label_key(str(header)), _numbers(table[header])
        # A sparse feature may match a rare event by chance.
        telling = len(recorded) >= _GLANCE and (recorded != recorded.median()).sum() >= _MIN_EVENTS
        if key in outcomes and telling and not traits.alterations:
            order = recorded.sort_values(kind="stable")
            glance = order.iloc[np.linspace(0, len(order) - 1, _GLANCE, dtype=int)]
            for row in np.flatnonzero(_in_step(matrix.values[:, glance.index.to_numpy()], glance)):
                found[row] |= _in_step(matrix.values[row][None, recorded.index], recorded)[0]
        for row in np.flatnonzero(pc.equal(keys, key)):
            own, typed = matrix.values[row], matrix.rows[row]
            few_values = 2 * len(np.unique(own)) <= min(len(own), 20) and (own % 1 == 0).any()
            repeats = _is_copy(own, recorded) or (key in declared and few_values)
            # A label may record the state of a gene that the assay measures too.
            gene = spell([typed])[0] in genes or (
                traits.alterations and re.fullmatch(_SYMBOL, typed)
            )
            found[row] |= bool(one_table or (repeats and not gene))
    if isinstance(spec.features, list):
        found &= ~matrix.rows.isin(spec.features)
    return found
