import raypipe
from raypipe.storage.encoding import decode_frame
from raypipe.storage.output import Output


def assert_same(out, undisturbed):
    found, copy = raypipe.load(out), Output(out).results
    for name in ("clusters.tsv", "scores.tsv", "summary.json"):
        assert copy.read(name) == found.version.read(name) == undisturbed.version.read(name)


def saved_tasks(out, artifact="clustering"):
    return list(out.glob(f"raypipe-store/artifacts/{artifact}/*/tasks/*/*/*.parquet"))


def traces(out, needles):
    """The files in which any of `needles` occurs, once Parquet is decoded."""
    found = []
    root = Output(out).root
    for path in root.files():
        content = root.read(path)
        if path.endswith(".parquet"):
            frame = decode_frame(content)
            packed = list(frame) == ["name", "dtype", "shape", "data"]
            content = b"".join(frame["data"]) if packed else frame.to_csv().encode()
            numbers = frame.select_dtypes("float32").to_numpy()
            content += numbers.tobytes() + numbers.T.tobytes()
        if any(needle in path.encode() + content for needle in needles):
            found.append(path)
    return found
