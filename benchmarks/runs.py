"""Wall time and peak memory of whole commands, with an embedded Ray and inline.

Memory is the sum over all processes, sampled every second: proportional counts a shared page once,
and resident counts it in every process that maps it.
"""

import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from sklearn.metrics import adjusted_rand_score

import raypipe
from benchmarks.common import arguments, command, show
from tests.support.public_studies import study


def measure(out: Path, *words: object, **settings: Any) -> dict[str, float]:
    """Run a `command`, and watch its memory."""
    call = command(out, *words, **settings)
    started, proportional, resident = time.perf_counter(), 0, 0
    driver = psutil.Popen(call, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    code = None
    while code is None:
        with suppress(psutil.Error):
            usage = [p.memory_full_info() for p in (driver, *driver.children(recursive=True))]
            proportional = max(proportional, sum(one.pss for one in usage))
            resident = max(resident, sum(one.rss for one in usage))
        with suppress(psutil.TimeoutExpired):
            code = driver.wait(1)
    if code:
        raise subprocess.CalledProcessError(code, call)
    return {
        "wall s": round(time.perf_counter() - started, 1),
        "proportional GiB": round(proportional / 2**30, 2),
        "resident GiB": round(resident / 2**30, 2),
    }


def main() -> None:
    data, rows = arguments(__doc__).parse_args().data, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for cohort in ("lusc", "crc"):
            (file := folder / f"{cohort}.yaml").write_text(json.dumps(study(data, cohort)))
            for engine in ("ray", "inline"):
                found = measure(folder / cohort / engine, "run", file, engine=engine)
                rows.append({"command": f"run {cohort}, {engine}", **found})
        rows.append({"command": "the same again", **measure(folder / "crc" / "ray", "run", file)})

        found = measure(folder / "demo", "demo", k=4)
        ari = raypipe.load(folder / "demo").summary["labels"]["subtype"]["ari"]
        rows.append({"command": "demo, k=4", **found, "ARI": ari})

        published = data / "pathme_scores"
        paper = {"protocol": "paper", "k": 5, "beta": 0.008, "runs": 500}
        found = measure(folder / "paper", "cluster", published / "crc_scores.tsv.gz", **paper)
        ours, theirs = raypipe.load(folder / "paper"), pd.read_table(published / "crc_clusters.tsv")
        both = ours.clusters.merge(theirs, on="sample")
        found["ARI"] = adjusted_rand_score(both["cluster_x"], both["cluster_y"])
        found["objective"] = ours.summary["clustering"]["objective"]
        rows.append({"command": "cluster, the authors' scores", **found})
    show(f"Whole commands on {psutil.cpu_count()} cores", rows)


if __name__ == "__main__":
    main()
