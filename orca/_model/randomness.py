"""The random streams of Python, NumPy and torch, seeded and saved together."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# Keep the streams that come from one seed apart.
STEPS, ORDER, CREATOR, EVALUATION, LOADER = range(5)


def derive(*parts: int) -> int:
    """Return a seed that depends on all the parts."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0]) >> 1


def seed_all(seed: int) -> None:
    """Seed every stream."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def capture() -> dict[str, Any]:
    """Return the state of every stream."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def restore(state: dict[str, Any]) -> None:
    """Go back to what ``capture`` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the streams for a block and put them back afterwards. None leaves them alone."""
    if seed is None:
        yield
        return
    before = capture()
    seed_all(seed)
    try:
        yield
    finally:
        restore(before)
