"""The random streams of Python, NumPy and torch, seeded and saved together."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from orca._runtime.log import warn

# Tags that keep the streams derived from one seed distinct.
STEPS, ORDER, CREATOR, EVALUATION, LOADER, LAZY, PREPROCESS, MARKS, REFIT = range(9)
# What fixes the streams: a seed, or what ``capture`` returned.
Start = int | dict[str, Any]
_PATIENCE_SECONDS = 60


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
    """Restore every stream to a state that ``capture`` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


@contextlib.contextmanager
def seeded(seed: Start | None) -> Iterator[None]:
    """Seed the streams for a block, and restore them afterwards. None leaves them alone."""
    if seed is None:
        yield
        return
    before = capture()
    if isinstance(seed, dict):
        restore(seed)
    else:
        seed_all(seed)
    try:
        yield
    finally:
        restore(before)


class RngLock:
    """Makes estimators on different threads take turns with the process-wide random streams.

    A thread that waits too long warns, and goes on without the lock.
    """

    def __init__(self) -> None:
        # A waiting thread holds this outer lock, so the last holder cannot get back in ahead of it.
        self._entry_lock = threading.Lock()
        self._lock = threading.Lock()
        self._holder: int | None = None

    def _enter(self) -> None:
        with self._entry_lock:
            if self._lock.acquire(timeout=_PATIENCE_SECONDS):
                self._holder = threading.get_ident()
                return
        warn(
            "Another estimator is busy in this process, and shares its random numbers with this "
            "one, so a seed may not fix their results. Run them one after the other."
        )

    def _leave(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = None
            self._lock.release()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Hold the lock for a block. A thread that holds it already may enter again."""
        if self._holder == threading.get_ident():
            yield
            return
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def give_way(self) -> None:
        """Let a waiting thread take its turn, then take the lock back and restore the streams."""
        if self._entry_lock.locked() and self._holder == threading.get_ident():
            state = capture()
            self._leave()
            self._enter()
            restore(state)


RNG_LOCK = RngLock()
