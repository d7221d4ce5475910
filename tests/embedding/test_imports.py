import subprocess
import sys

from benchmarks.supervision import settings_of, simulate
from raypipe.embedding.stage import embedding
from raypipe.execution.work import Work
from raypipe.storage.encoding import encode_values

SCRIPT = """
import sys
import numpy as np
from raypipe.stages.embeddings import embedding
from raypipe.storage.parquet import decode_values
model = decode_values(sys.stdin.buffer.read())
scores = embedding(model["methods"]).transform(model, {"expression": np.ones((3, 500))}).scores
print(len(scores), "torch" in sys.modules, "optuna" in sys.modules)
"""


def test_a_stored_model_scores_samples_without_torch_or_its_decoder():
    settings = settings_of("auto", None)
    model = embedding(settings.methods).fit(simulate(0)[0], settings, Work()).model
    stored = encode_values({name: part for name, part in model.items() if "decoder." not in name})

    done = subprocess.run([sys.executable, "-c", SCRIPT], input=stored, capture_output=True)

    assert done.stdout.split() == [b"3", b"False", b"False"], done.stderr
