"""Atomically replaces an export of several files, even while others read or write the folder.

The parts are written first, under names that no other export has. Then the index, the one file that
lists them, is replaced. A part that the index no longer lists is never needed again.
"""

import contextlib
import re
import threading
from collections.abc import Mapping

from orca._runtime import files, leftovers

# Threads publish one at a time: a part's name identifies its process, not its thread, so only the
# end of the process shows that the part is no longer being written.
_turn = threading.Lock()


def publish(
    index: str, content: bytes, parts: Mapping[str, bytes | str], kind: re.Pattern[str]
) -> None:
    """Write an index and the parts beside it, and remove the parts that are no longer in use.

    Args:
        index: The location of the file that readers open first.
        content: Its content, which has the name of each part.
        parts: The other files by name, as their content or as the location of a file to copy. Each
            name has a ``leftovers.new_name()`` in it.
        kind: Matches the names of such parts. No other file is removed.
    """
    folder = index.rpartition("/")[0]
    with _turn:
        finished = set(parts)
        try:
            for name, part in parts.items():
                if isinstance(part, str):
                    files.copy_file(part, files.join(folder, name))
                else:
                    files.write_whole(files.join(folder, name), part)
            with contextlib.suppress(OSError):
                finished |= _named_by(index, _names(folder, kind))
            files.write_whole(index, content)
        finally:
            with contextlib.suppress(Exception):  # Unless the index can be read, all files stay.
                finished |= {name for name in _names(folder, kind) if _is_left(folder, name)}
                for name in finished - _named_by(index, finished):
                    files.remove_file(files.join(folder, name))


def _names(folder: str, kind: re.Pattern[str]) -> set[str]:
    filesystem, path = files.locate(folder or "/")
    names = (each.rpartition("/")[2] for each in filesystem.ls(path, detail=False))
    return set(filter(kind.fullmatch, names))


def _named_by(index: str, names: set[str]) -> set[str]:
    """Return the names that currently appear in the index file."""
    if not names:
        return set()
    filesystem, path = files.locate(index)
    try:
        content = filesystem.cat_file(path)
    except FileNotFoundError:
        return set()
    return {name for name in names if name.encode() in content}


def _is_left(folder: str, name: str) -> bool:
    """Whether a part is abandoned: the process that wrote it has ended, or the file is stale."""
    maker = leftovers.NAME.search(name)
    if maker is not None and leftovers.has_ended(maker):
        return True
    filesystem, path = files.locate(files.join(folder, name))
    try:
        return leftovers.is_stale(filesystem.modified(path).timestamp())
    except (OSError, NotImplementedError):  # Another export may just have removed it.
        return False
