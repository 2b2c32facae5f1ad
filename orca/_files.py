"""Paths and URLs as fsspec file systems, and writing that never harms the previous file."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from typing import Any


def normalise(location: Any) -> str:
    """Return a URL or absolute path that means the same in every process."""
    text = os.fspath(location)
    if text.startswith("dbfs:"):
        path = "/" + text.removeprefix("dbfs:").lstrip("/")
        return path if path.startswith("/Volumes/") else "/dbfs" + path
    if re.match(r"[A-Za-z][\w+.-]*(://|::)|file:/", text):
        return text
    return os.path.abspath(os.path.expanduser(text))


def locate(location: Any) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    import fsspec

    # Listings are not cached, because other processes write to the same folders.
    filesystem, path = fsspec.core.url_to_fs(normalise(location))
    filesystem.invalidate_cache()
    return filesystem, path


def join(folder: Any, name: str) -> str:
    """Return the location of ``name`` inside ``folder``."""
    return f"{os.fspath(folder).rstrip('/')}/{name}"


def is_local(filesystem: Any) -> bool:
    """Whether an fsspec file system is this machine's own."""
    return bool(getattr(filesystem, "local_file", False))


def write_whole(location: Any, content: bytes) -> None:
    """Write a file so that a reader sees the old content or the new, and never a part."""
    filesystem, path = locate(location)
    if filesystem.async_impl:  # An object store: an upload appears whole or not at all.
        filesystem.pipe_file(path, content)
        return
    folder, _, name = path.rpartition("/")
    filesystem.makedirs(folder or "/", exist_ok=True)
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        if is_local(filesystem):
            _replace_local(draft, path, content)
        else:
            filesystem.pipe_file(draft, content)
            filesystem.mv(draft, path)
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(draft)


def _replace_local(draft: str, path: str, content: bytes) -> None:
    unsupported = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EXDEV)
    with open(draft, "wb") as file:
        file.write(content)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in unsupported:
                raise
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in unsupported:
            raise
        # Mounts of object stores may not rename. They publish a file when it is closed.
        shutil.copyfile(draft, path)
