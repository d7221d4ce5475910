import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import raypipe
from raypipe.notes import Note, as_json, note, templates
from raypipe.storage.artifacts import Artifact
from raypipe.storage.location import Location
from raypipe.storage.records import Findings, Parts, Record

PACKAGE = Path(raypipe.__file__).parent


class Layer(NamedTuple):
    weights: np.ndarray
    name: str


@dataclass(frozen=True)
class Model(Record):
    layers: list[Layer]
    by_assay: dict[str, np.ndarray]
    head: Layer | None
    extra: Parts
    findings: Findings
    added_later: list[int] = field(default_factory=list)


def test_a_nested_record_comes_back_from_storage(tmp_path):
    findings = Findings(
        {"t": pd.DataFrame({"x": [1]})}, {"p": np.nan}, [note("subtype_new", number=2)]
    )
    layers = [Layer(np.eye(2), "first"), Layer(np.ones(3), "second")]
    model = Model(layers, {"a/b": np.arange(2)}, None, {"c/d": 1}, findings)
    artifact = Artifact(Location.of(tmp_path), "model", "key")
    artifact.write({k: v for k, v in model.to_parts().items() if k != "added_later"}, {})

    back = artifact.load(Model)

    np.testing.assert_equal(back.layers, layers)
    np.testing.assert_equal(back.by_assay, model.by_assay)
    assert (back.head, back.extra, back.added_later) == (None, {"c/d": 1}, [])
    assert (back.findings.summary, back.findings.warnings) == ({"p": None}, findings.warnings)
    assert back.findings.tables["t"].equals(findings.tables["t"])


def test_text_in_a_note_is_private_unless_its_field_is_public(monkeypatch):
    monkeypatch.setitem(templates(), "outer", "{assay}: {n:,} of {samples}, {reason}")
    monkeypatch.setitem(templates(), "inner", "as {values}")
    samples = pd.Index(["A", "B", "{n}"])
    whole = note(
        "outer", assay="rna", n=np.int64(1200), samples=samples, reason=note("inner", values=["x"])
    )

    assert str(Note.from_json(as_json(whole))) == "rna: 1,200 of A, B, {n}, as x"
    assert str(whole.withheld()) == "rna: 1,200 of [withheld], as [withheld]"
    assert "of B, [withheld]," in str(whole.withheld(lambda field, text: text == "B"))


def test_every_code_has_words_and_has_them_once():
    files = [tomllib.loads(file.read_text()) for file in (PACKAGE / "messages").iterdir()]
    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))

    used = set(re.findall(r'(?<![.\w])note\(\s*"(\w+)"', source))

    assert "subtype_new" in used
    assert used <= templates().keys()
    assert sum(map(len, files)) == len(templates())
