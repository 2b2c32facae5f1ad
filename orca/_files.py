"""Paths and URLs as fsspec file systems, and writing that never harms the previous file."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import os
import re
import shutil
import uuid
from typing import TYPE_CHECKING

from orca.errors import CheckpointError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Location = str | os.PathLike[str]


def normalise(location: Location) -> str:
    """Return a URL or absolute path that means the same in every process."""
    text = os.fspath(location)
    if text.startswith("dbfs:"):
        path = "/" + text.removeprefix("dbfs:").lstrip("/")
        return path if path.startswith("/Volumes/") else "/dbfs" + path
    if re.match(r"[A-Za-z][\w+.-]*(://|::)|file:/", text):
        return text
    return os.path.abspath(os.path.expanduser(text))


def locate(location: Location) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    import fsspec

    url = normalise(location)
    if url.startswith(("s3://", "s3a://")) and not importlib.util.find_spec("s3fs"):
        raise ImportError(f"{url} needs the extra s3: pip install s3fs", name="s3fs")
    filesystem, path = fsspec.core.url_to_fs(url)
    # Listings are not cached, because other processes write to the same folders.
    filesystem.invalidate_cache()
    return filesystem, path


def join(folder: Location, name: str) -> str:
    """Return the location of ``name`` inside ``folder``."""
    return f"{os.fspath(folder).rstrip('/')}/{name}"


def is_local(filesystem: AbstractFileSystem) -> bool:
    """Whether an fsspec file system is this machine's own."""
    return bool(getattr(filesystem, "local_file", False))


def write_whole(location: Location, content: bytes) -> None:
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


def remove_folder(location: Location) -> None:
    """Remove a folder of orca's own, to which a cancelled task may still add its last file."""
    for _ in range(3):
        with contextlib.suppress(OSError):
            filesystem, path = locate(location)
            if is_local(filesystem):
                shutil.rmtree(path)
            elif filesystem.async_impl:  # Its rm would take brackets in a path for a pattern.
                for name in filesystem.find(path):
                    filesystem.rm_file(name)
            else:
                filesystem.rm(path, recursive=True)
            break


def require_writable(folder: Location) -> None:
    """Raise now, and not after training, if no checkpoint could be written into a folder."""
    location = join(folder, f".probe-{uuid.uuid4().hex[:8]}")
    try:
        write_whole(location, b"")
    except Exception as error:
        raise CheckpointError(
            f"Cannot write checkpoints to {folder}: {error}. Choose a folder that the driver can "
            "write to."
        ) from error
    filesystem, path = locate(location)
    with contextlib.suppress(OSError):
        filesystem.rm_file(path)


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
