import subprocess
import sys

from raypipe.config import Settings
from raypipe.config.study import load_study
from raypipe.data.ingest import read_study
from raypipe.embedding.stage import embedding
from raypipe.execution.work import Work
from raypipe.storage.encoding import encode_values

SCRIPT = """
import sys
import numpy as np
from raypipe.embedding.stage import embedding
from raypipe.storage.encoding import decode_values
model = decode_values(sys.stdin.buffer.read())
scores = embedding(model["methods"]).transform(model, {"expression": np.ones((3, 5000))}).scores
print(len(scores), "torch" in sys.modules, "optuna" in sys.modules)
"""


def test_a_stored_model_scores_samples_without_torch_or_its_decoder(small_study):
    settings = Settings(protocol="quick", method=["pathme", "maui"])
    cohort = read_study(load_study(small_study), needs_pathways=True).cohort
    model = embedding(settings.methods).fit(cohort, settings, Work()).model
    stored = encode_values({name: part for name, part in model.items() if "decoder." not in name})

    done = subprocess.run([sys.executable, "-c", SCRIPT], input=stored, capture_output=True)

    assert done.stdout.split() == [b"3", b"False", b"False"], done.stderr
