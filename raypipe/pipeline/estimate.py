"""A rough forecast of a run's time and memory, from the size of its problem."""

from collections.abc import Sequence
from typing import NamedTuple

from raypipe.config import Settings
from raypipe.data.cohort import Cohort


class Estimate(NamedTuple):
    cpu_seconds: float
    memory_bytes: float


def estimate(cohort: Cohort, ks: Sequence[int], settings: Settings) -> Estimate:
    return Estimate(0, 0)
