"""What `supervise` gains on a weak signal, and what it reports for shuffled outcomes."""

from typing import Any

import pandas as pd

from benchmarks.common import arguments, show
from raypipe.execution.work import one_thread
from tests.support.supervised import discover, reported, settings_of, simulate


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--draws", type=int, default=2, help="five times as many are shuffled")
    draws, rows = parser.parse_args().draws, []
    for supervised, shuffled in ((False, False), (True, False), (True, True)):
        found = []
        for seed in range(draws * (5 if shuffled else 1)):
            row: dict[str, Any] = {}
            for outcome in ("class", "OS"):
                settings = settings_of("auto", outcome if supervised else None)
                with one_thread():
                    subject = discover(*simulate(seed, shuffled=shuffled), settings)
                    row |= reported(subject, outcome, settings)
            found.append(row | {name: row[name] <= 0.05 for name in ("p", "p in sample")})
        means = pd.DataFrame(found).mean().round(3).to_dict()
        rows.append({"supervised": supervised, "shuffled": shuffled, "draws": len(found), **means})
    show("Means over draws; for p, the share at 0.05 or less", rows)


if __name__ == "__main__":
    main()
