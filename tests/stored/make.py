"""Make format_N.tar.xz: a simulated study, and what the release that wrote format N made of it.

Run it from a clone of the repository: ``python tests/stored/make.py N``.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASES = {"1": "dc66cfc", "2": "98aa6d3"}
RUN = """
import raypipe
from raypipe.data.simulate import simulate

study = simulate(n_samples=48, n_subtypes=3, n_pathways=10, seed=5).write("study")
raypipe.run(study, "out", engine="inline", protocol="quick", k=3)
if hasattr(raypipe, "export"):
    raypipe.export("out", "classifier.parquet")
    raypipe.predict("classifier.parquet", study, "calls")
"""


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    here, number = Path(__file__).resolve().parent, sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(
            ["git", "archive", RELEASES[number], "raypipe"], cwd=here.parents[1]
        )
        subprocess.run(["tar", "-x"], input=source, cwd=folder, check=True)
        subprocess.run([sys.executable, "-c", RUN], cwd=folder, check=True)
        with tarfile.open(here / f"format_{number}.tar.xz", "w:xz") as archive:
            for name in ("study", "out", "classifier.parquet", "calls"):
                if Path(folder, name).exists():
                    archive.add(Path(folder, name), name, filter=anonymous)
