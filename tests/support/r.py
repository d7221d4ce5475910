"""R as a reference."""

import shutil
import subprocess

import numpy as np
import pytest

_START = """
if (!require(survival, quietly = TRUE)) quit(status = 77)
d <- read.csv(file("stdin"))
if (!is.null(d$time))
  d$y <- if (is.null(d$entry)) Surv(d$time, d$event) else Surv(d$entry, d$time, d$event)
show <- function(x) cat(sub("NA", "nan", format(as.numeric(x), digits = 14)), "\\n")
"""


def run_r(script, frame, folder):
    """Run a script on the data frame `d`, with survival `y`; return what each `show` printed."""
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    (path := folder / "reference.R").write_text(_START + script)
    done = subprocess.run(["Rscript", path], input=frame.to_csv(), text=True, capture_output=True)
    if done.returncode == 77:
        pytest.skip("R's package survival or limma is not installed")
    assert done.returncode == 0, done.stderr
    return [np.array(line.split(), float) for line in done.stdout.splitlines()]
