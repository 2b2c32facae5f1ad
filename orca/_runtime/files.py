"""Resolves paths and URLs to fsspec file systems, and writes files atomically."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import inspect
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from orca._runtime import leftovers
from orca.errors import CheckpointError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Location = str | os.PathLike[str]
Content = bytes | Iterable[bytes | memoryview]
_COPIED_BYTES = 16 << 20
# Links of a chain, as in simplecache::s3://bucket, may come before the scheme.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://|file:/")
# The errors that file systems, mainly mounted object stores, give for an unsupported call.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EXDEV)


def normalise(location: Location) -> str:
    """Return a URL or absolute path that means the same in every process."""
    text = os.fspath(location)
    if text.startswith("dbfs:"):
        return _mounted(text)
    if not _URL.match(text):
        return os.path.abspath(os.path.expanduser(text))
    if "::" in text and "://" not in text.rpartition("::")[2]:
        raise ValueError(
            f"In a URL '::' joins one file system to another, so {text!r} would name another "
            "file. Choose a name without '::'."
        )
    return text


def _mounted(url: str) -> str:
    """Return the path of a ``dbfs:`` URL in Databricks' mount."""
    path = "/" + url.removeprefix("dbfs:").lstrip("/")
    if not path.startswith("/Volumes/"):
        path = "/dbfs" + path
    mount = "/" + path.split("/")[1]
    if not os.path.isdir(mount):
        raise ValueError(
            f"{url} needs the mount {mount}, which this machine lacks, so files would go to its "
            "own disk and be lost with it. Use a Unity Catalog volume, or the store's own URL."
        )
    return path


def locate(location: Location) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    import fsspec

    url = normalise(location)
    if os.path.isabs(url):  # fsspec would cut a path at '::'.
        return fsspec.filesystem("file"), url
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


def write_whole(location: Location, content: Content, replace: bool = True) -> None:
    """Write a file so that a reader sees the old content or the new, and never a part.

    Content that is too large to hold comes in pieces. Without ``replace``, a file that is there
    already raises FileExistsError.
    """
    filesystem, path = locate(location)
    if not replace and filesystem.exists(path):
        raise FileExistsError(path)
    if filesystem.async_impl:  # An object store: an upload appears whole or not at all.
        condition = {} if replace else _only_if_absent()
        _upload(filesystem, path, content, **condition)
        return
    folder = path.rpartition("/")[0]
    filesystem.makedirs(folder or "/", exist_ok=True)
    remove_leftovers(filesystem, folder or "/")
    draft = f"{folder}/.{leftovers.new_name()}.tmp"
    try:
        if is_local(filesystem):
            _write_durably(draft, content)
            _publish(draft, path, replace)
        else:
            _upload(filesystem, draft, content)
            filesystem.mv(draft, path)
    finally:
        with contextlib.suppress(OSError):
            filesystem.rm_file(draft)


def _upload(filesystem: AbstractFileSystem, path: str, content: Content, **condition: str) -> None:
    if isinstance(content, bytes):
        filesystem.pipe_file(path, content, **condition)
        return
    with tempfile.NamedTemporaryFile(prefix="orca-") as whole:
        whole.writelines(content)
        whole.flush()
        filesystem.put_file(whole.name, path)


def copy_file(source: Location, target: Location) -> None:
    """Copy a file that never changes, so that it appears whole. Where possible it is a link."""
    origin, source_path = locate(source)
    filesystem, path = locate(target)
    if is_local(origin) and is_local(filesystem):
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        with contextlib.suppress(OSError):
            return os.link(source_path, path)
    elif origin is filesystem and filesystem.async_impl:
        filesystem.cp_file(source_path, path)
        return
    with origin.open(source_path, "rb") as file:
        write_whole(target, iter(lambda: file.read(_COPIED_BYTES), b""))


def copy_folder(source: Location, target: Location) -> None:
    """Copy a folder of files that never change. On a disk it appears whole, or not at all."""
    origin, source_path = locate(source)
    filesystem, path = locate(target)
    names = [each.rpartition("/")[2] for each in origin.ls(source_path, detail=False)]
    if set(names) <= set(_names_in(filesystem, path)):
        return
    draft = os.fspath(target)
    if is_local(filesystem):
        draft = f"{path.rpartition('/')[0]}/.{leftovers.new_name()}.tmp"
    try:
        for name in names:
            copy_file(join(source, name), join(draft, name))
        if is_local(filesystem):
            shutil.rmtree(path, ignore_errors=True)
            shutil.move(draft, path)
    except BaseException:
        remove_folder(draft)
        raise


def folders_in(folder: Location) -> list[str]:
    """Return the names in a folder of folders. One that is missing has none."""
    return _names_in(*locate(folder))


def _only_if_absent() -> dict[str, str]:
    """Return the keywords of a conditional upload, which fsspec has from 2024.12."""
    import fsspec

    offered = inspect.signature(fsspec.AbstractFileSystem.pipe_file).parameters
    return {"mode": "create"} if "mode" in offered else {}


def remove_file(location: Location) -> None:
    """Remove a file, if it is there and can be removed."""
    filesystem, path = locate(location)
    with contextlib.suppress(OSError):
        filesystem.rm_file(path)


def move_file(source: Location, target: Location) -> None:
    """Move a file within one file system."""
    filesystem, source_path = locate(source)
    target_path = locate(target)[1]
    filesystem.makedirs(target_path.rpartition("/")[0], exist_ok=True)
    if is_local(filesystem):
        shutil.move(source_path, target_path)
    else:  # Their mv would take brackets for a pattern.
        filesystem.cp_file(source_path, target_path)
        filesystem.rm_file(source_path)


def remove_leftovers(filesystem: AbstractFileSystem, folder: str) -> None:
    """Remove the temporary files and staged rows that killed processes have left in a folder."""
    for name in _names_in(filesystem, folder):
        match = leftovers.NAME.fullmatch(name.removeprefix(".").removesuffix(".tmp"))
        if match is None:
            continue
        path = f"{folder}/{name}"
        with contextlib.suppress(OSError, NotImplementedError):
            if leftovers.has_ended(match) or leftovers.is_stale(_last_write(filesystem, path)):
                _remove(filesystem, path)


def _names_in(filesystem: AbstractFileSystem, folder: str) -> list[str]:
    try:
        if is_local(filesystem):  # fsspec would look at each file.
            return os.listdir(folder)
        paths = filesystem.ls(folder, detail=False)
    except OSError:
        return []
    return [path.rstrip("/").rpartition("/")[2] for path in paths]


def _last_write(filesystem: AbstractFileSystem, path: str) -> float:
    """Return when a file, or any file in a folder, was last written."""
    times = [filesystem.modified(each).timestamp() for each in filesystem.find(path)]
    return max(times, default=time.time())


def _remove(filesystem: AbstractFileSystem, path: str) -> None:
    """Remove a file or a folder."""
    if is_local(filesystem) and os.path.isdir(path):
        shutil.rmtree(path)
    elif filesystem.async_impl or is_local(filesystem):
        for name in filesystem.find(path):  # Their rm would take brackets for a pattern.
            filesystem.rm_file(name)
    else:
        filesystem.rm(path, recursive=True)


def remove_folder(location: Location) -> None:
    """Remove one of orca's own folders. It retries, as a cancelled task may still add a file."""
    for _ in range(3):
        with contextlib.suppress(OSError):
            _remove(*locate(location))
            break


def require_writable(folder: Location) -> None:
    """Raise now, and not after training, if no checkpoint could be written into a folder."""
    location = join(folder, f".{leftovers.new_name()}")
    try:
        write_whole(location, b"")
    except Exception as error:
        raise CheckpointError(
            f"Cannot write checkpoints to {folder}: {error}. Choose a folder that the driver can "
            "write to."
        ) from error
    remove_file(location)


def _write_durably(path: str, content: Content) -> None:
    with open(path, "wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def _publish(draft: str, path: str, replace: bool) -> None:
    """Move or link a local temporary file to its final path, or copy it where neither works."""
    try:
        if replace:
            os.replace(draft, path)
        else:
            os.link(draft, path)  # Unlike a rename, this fails if the name is taken.
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM):
            raise
        # Mounts of object stores may not rename or link. They publish a file when it is closed.
        with open(draft, "rb") as source, open(path, "wb" if replace else "xb") as target:
            shutil.copyfileobj(source, target)
