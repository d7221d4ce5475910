"""Seeds that depend on what an item is, never on where or when it runs."""

import hashlib

import numpy as np


def derive_seed(seed: int, *names: object) -> int:
    """Return a 32-bit seed for the item called `names` in the run seeded with `seed`."""
    identity = "\0".join(str(part) for part in (seed, *names))
    return int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=4).digest())


def generator(seed: int, *names: object) -> np.random.Generator:
    """Return the random generator of the item called `names`."""
    return np.random.default_rng(derive_seed(seed, *names))
