"""R as a reference."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from raypipe.execution.work import ONE_THREAD

_EACH = """
show <- function(x) cat(sub("NA", "nan", format(as.numeric(x), digits = 14)), "\\n")
for (file in commandArgs(TRUE)) {
  d <- read.csv(file)
  if (!is.null(d$time)) {
    if (!require(survival, quietly = TRUE)) quit(status = 77)
    d$y <- if (is.null(d$entry)) Surv(d$time, d$event) else Surv(d$entry, d$time, d$event)
  }
  SCRIPT
  cat("end\\n")
}
"""


def run_r(script, frame, folder):
    """Run a script on the data frame `d`, with survival `y`; return what each `show` printed."""
    return run_r_on_each(script, [frame], folder)[0]


def run_r_on_each(script, frames, folder):
    """The same for several frames in one process, as R takes a second to load `survival`."""
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    (path := folder / "reference.R").write_text(_EACH.replace("SCRIPT", script))
    files = [folder / f"{i}.csv" for i in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        frame.to_csv(file)
    done = subprocess.run(["Rscript", path, *files], text=True, capture_output=True)
    if done.returncode == 77:
        pytest.skip("R's package survival or limma is not installed")
    assert done.returncode == 0, done.stderr
    printed = done.stdout.split("end\n")[:-1]
    return [[np.array(line.split(), float) for line in one.splitlines()] for one in printed]


_SNMF = """
suppressMessages(library(NMF))
given <- commandArgs(TRUE)
x <- t(as.matrix(read.delim(given[1], row.names = 1)))
beta <- as.numeric(given[3])
for (seed in seq_len(given[4])) {
  set.seed(seed)
  time <- system.time(fit <- nmf(x, as.integer(given[2]), method = "snmf/r", beta = beta))
  objective <- NMF:::.snmf.objective(x, basis(fit), coef(fit), max(x), beta)
  cat(time[["user.self"]] + time[["sys.self"]], sprintf("%.6f", objective), "\\n")
}
"""


def snmf_in_r(path: str, k: int, beta: float, runs: int) -> np.ndarray:
    """Return each run's CPU seconds and objective."""
    command = ["Rscript", "-e", _SNMF, path, str(k), str(beta), str(runs)]
    printed = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True)
    return np.loadtxt(printed.splitlines(), ndmin=2)
