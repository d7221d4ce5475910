"""Rate each cell line against the tumours alone."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from raypipe.data.cohort import Assay, Cohort
from raypipe.errors import InputError
from raypipe.methods.matching import MIN_FEATURES, rate
from raypipe.stages.matching.shared import Shared

PREFERENCE = ("expression", "protein", "mirna", "methylation", "other", "copy_number", "mutations")
_ABSOLUTE = 0.05
"""An assay with a smaller share of negative values holds levels, not differences from a mean."""


def check_scales(shared: Mapping[str, Shared]) -> None:
    """Raise `InputError` if one side of an assay was centred by feature and the other was not."""

    def mismatched(one: Assay, other: Assay) -> bool:
        negative = (other.values < 0).sum() / (~np.isnan(other.values)).sum()
        return (
            one.recipe.scale == "zscore" and other.recipe.scale != "zscore" and negative < _ABSOLUTE
        )

    for name, pair in shared.items():
        if mismatched(pair.assay, pair.line_assay) or mismatched(pair.line_assay, pair.assay):
            side = "tumours" if pair.assay.recipe.scale == "zscore" else "cell lines"
            raise InputError(
                f"{name} is centred gene by gene for the {side} only, so a line cannot be compared "
                "with a tumour. Give both as levels (counts, TPM or log values), or set "
                "protocol: paper in the lines' study, which centres each cohort."
            )


def ratings(shared: Mapping[str, Shared], tumours: Cohort, lines: Cohort) -> pd.DataFrame:
    """Rate each line on the first assay, in order of preference, of which it has enough."""
    tables = []
    for name, pair in sorted(shared.items(), key=lambda item: PREFERENCE.index(item[1].assay.kind)):
        rows = np.flatnonzero((~np.isnan(pair.lines)).sum(axis=1) >= MIN_FEATURES)
        known = np.flatnonzero(~np.isnan(pair.tumours).all(axis=1))
        if len(rows) and len(known) >= 3:
            rating = rate(pair.lines[rows], pair.tumours[known])
            table = pd.DataFrame(rating._asdict(), index=rows).assign(assay=name)
            tables.append(table.assign(nearest=np.array(tumours.samples)[known[rating.nearest]]))
    if not tables:
        raise InputError(
            f"No cell line has {MIN_FEATURES} values among the features that it shares with the "
            "tumours. Check the lines' matrices for gaps."
        )
    table = pd.concat(tables).groupby(level=0).head(1).reindex(range(len(lines.samples)))
    table["fit"] = table["fit"].eq(True)
    return table.fillna({"score": 0.0}).rename(columns={"nearest": "nearest_tumour"})


def cautions(shared: Mapping[str, Shared], table: pd.DataFrame) -> list[str]:
    """Return what limits the ratings in `table`."""
    warnings = []
    for name in table["assay"].dropna().unique():
        assay = shared[name].assay
        if assay.recipe.scale == "zscore":
            warnings.append(
                f"{name} is centred gene by gene, which removes what marks a tissue, so a line "
                "from another tissue may pass. Uncentred values give a stricter verdict."
            )
        if assay.kind in ("mutations", "copy_number"):
            warnings.append(
                f"Some lines are rated on {name} alone, which says little about their tissue. "
                "Expression gives a surer verdict."
            )
    return warnings
