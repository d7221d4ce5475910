import raypipe
from raypipe.storage.output import Output


def assert_same(out, undisturbed):
    found, copy = raypipe.load(out), Output(out).results
    for name in ("clusters.tsv", "scores.tsv", "summary.json"):
        assert copy.read(name) == found.version.read(name) == undisturbed.version.read(name)


def saved_tasks(out, artifact="clustering"):
    return list(out.glob(f"raypipe-store/artifacts/{artifact}/*/tasks/*/*/*.parquet"))
