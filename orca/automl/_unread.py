"""Refuses a searched key that nothing reads, since its best value would mean nothing.

Before the first trial, the creators run with a config that records which keys they read. The values
of those keys are then varied, until each searched key has been read. A key that is still unread is
refused, unless code that runs later may read it. In that case it is accepted if that code contains
its name. Otherwise the first trial that runs to its end decides.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any

from orca._arrow import nested
from orca._runtime.arguments import suggest
from orca._workers.jobs.reads import Path, Rehearsal, sequence_like
from orca.automl._mentions import Mentions
from orca.automl._space import Space, dotted
from orca.automl._variations import Variations

# Runs the creators on a config, and watches some paths. It gives None if they raise.
Rehearse = Callable[[dict[str, Any], list[Path]], Rehearsal | None]
# After so many configs of which none could be built, the trials are left to report why.
_MOST_FAILURES = 8


class UnreadKeys:
    """Tracks the searched keys that no code has been seen to read."""

    def __init__(
        self, space: Space, own: Collection[str], code: Iterable[object], reads_later: bool
    ) -> None:
        """Collect the searched keys. No creator runs yet.

        Args:
            space: The search space.
            own: The keys that orca itself reads on the driver.
            code: The user's creators, operator and callbacks, and the config that they get.
            reads_later: Whether any of that code is given the config after the model is built.
        """
        self._variations = Variations(space)
        self._code = [*code, *space.choices()]
        self._reads_later = reads_later
        self._unread = {path for path in self._variations.searched() if path[0] not in own}
        self._read: set[Path] = set()
        # A config that could be built, and whether all that were tried could.
        self._built: dict[str, Any] | None = None
        self._all_built = True
        self._lock = threading.Lock()

    @property
    def paths(self) -> list[Path]:
        """The keys that a trial has to watch."""
        with self._lock:
            return sorted(self._unread, key=dotted)

    def check_creators(self, rehearse: Rehearse) -> None:
        """Raise for a key that no creator reads, if no later code can."""
        while self._unread and self._vary_until_read(rehearse):
            pass
        if self._built is None:
            self._unread.clear()
        is_certain = self._all_built and self._variations.is_exhaustive(self._unread)
        if self._reads_later or not is_certain:
            self._note({path for path in self._unread if self._is_mentioned(path)})
        # Reads by compiled code, such as pydantic's, are not recorded. If the creators fail on
        # a bare object() as the value, the key counts as read.
        for path in self.paths:
            if rehearse(_with_value(self._built, path, object()), self.paths) is None:
                self._note({path})
        if self._unread and not self._reads_later:
            raise self._refusal()

    def check_trial(self, read: set[Path], is_whole: bool) -> None:
        """Record the keys that a trial read. If it ran to its end, raise for any still unread."""
        self._note(read)
        if is_whole and self._unread:
            raise self._refusal()

    def _note(self, read: set[Path]) -> None:
        with self._lock:
            self._read |= read
            self._unread -= read

    def _vary_until_read(self, rehearse: Rehearse) -> bool:
        """Run the creators on varied configs until an unread key is read. Return whether one was.

        Varying that key in turn may lead the creators to read further keys.
        """
        held = set(self._unread)
        for seed, point in enumerate(self._variations.points(held)):
            if self._built is None and seed == _MOST_FAILURES:
                break
            drawn = self._variations.draw(point, seed)
            rehearsal = None
            if drawn is not None:
                self._note(drawn.read)
                rehearsal = rehearse(drawn.config, self.paths)
            if drawn is None or rehearsal is None:
                self._all_built = False
            else:
                self._built = drawn.config
                self._reads_later |= rehearsal.is_kept
                self._note(rehearsal.read)
            if self._unread != held:
                return True
            if self._reads_later and all(map(self._is_mentioned, self._unread)):
                break
        return False

    @functools.cached_property
    def _mentions(self) -> Mentions:
        return Mentions(self._code)

    def _is_mentioned(self, path: Path) -> bool:
        """Whether the user's code names the first part of a path that has not been read."""
        for depth, step in enumerate(path, 1):
            is_index = isinstance(step, int) and depth < len(path)
            if path[:depth] not in self._read and not is_index:
                return str(step) in self._mentions
        return False

    def _refusal(self) -> ValueError:
        names = list(map(dotted, self.paths))
        hint = suggest(names[0], sorted(map(dotted, self._read)))
        if not hint.startswith("Did you mean"):
            hint = hint.replace("There are:", "The keys that are read are:")
        return ValueError(
            f"search_space has {', '.join(map(repr, names))}, which no creator, operator, callback "
            "or sample_from reads from the config, so the trials would not differ by it. Read it "
            f"there, rename it or leave it out. {hint}"
        )


def _with_value(tree: nested.Tree, path: Path, value: object) -> nested.Tree:
    """Return a copy of a config with another value at a path."""
    if not path:
        return value
    step: Any = path[0]
    changed = _with_value(tree[step], path[1:], value)
    if isinstance(tree, dict):
        return {**tree, step: changed}
    return sequence_like(tree, [*tree[:step], changed, *tree[step + 1 :]])
