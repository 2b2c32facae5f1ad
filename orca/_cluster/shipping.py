"""Pickles that bring their own source code: orca's, and the user's modules that are not installed.

The same parcel serves Ray workers, classic Spark and Spark Connect. It changes no session and
writes no file, and a module that was edited since the last parcel is imported afresh.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import marshal
import os
import site
import socket
import sys
import sysconfig
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

# A module's name to its file name and its text.
Sources = dict[str, tuple[str, bytes]]
_MAX_PACKAGE_BYTES = 4 << 20
_NEVER_SHIPPED = {"__main__", "__mp_main__", "pyspark", "py4j", "ray", "orca", "cloudpickle"}


class Parcel:
    """Wraps a value. Unpickling installs the sources, and gives the value itself."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        folders, sources = _user_sources()
        packed = _compress(marshal.dumps(sources, 2))
        home = (socket.gethostname(), folders)
        return _make_unpacker(), (_own_sources(), packed, home, _dumps(self._value))


@functools.lru_cache(1)  # The sources seldom change between calls.
def _compress(content: bytes) -> bytes:
    return zlib.compress(content, 1)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not inspect.iscode(value):
            return super().reducer_override(value)
        # cloudpickle blanks the file's name, and with it the user's lines in a traceback.
        rebuild, parts = self.dispatch_table[type(value)](value)
        blank = next((i for i, part in enumerate(parts) if part == "<dynamic-code>"), None)
        if blank is None:
            return rebuild, parts
        return rebuild, (*parts[:blank], value.co_filename, *parts[blank + 1 :])


def _dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def pack(value: Any) -> bytes:
    """Return a pickle of ``value`` that opens where the sources are missing."""
    return bytes(cloudpickle.dumps(Parcel(value)))


def _make_unpacker() -> Callable[..., Any]:
    # Nested, and with its own imports, so that it is pickled whole instead of by name.
    def unpack(own: bytes, user: bytes, home: tuple[str, list[str]], payload: bytes) -> Any:
        import importlib.util
        import linecache
        import marshal
        import pickle
        import socket
        import sys
        import zlib

        class ShippedSources:
            def __init__(self) -> None:
                self.sources = marshal.loads(zlib.decompress(own))
                self.user = b""

            def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
                if name not in self.sources:
                    return None
                file = self.sources[name][0]
                loader: Any = self
                spec = importlib.util.spec_from_loader(
                    name, loader, origin=file, is_package=file.endswith("__init__.py")
                )
                if spec is not None:
                    spec.has_location = True
                return spec

            def create_module(self, spec: Any) -> None:
                return None

            def exec_module(self, module: Any) -> None:
                file, text = self.sources[module.__name__]
                exec(compile(text, file, "exec"), module.__dict__)

            def get_source(self, name: str) -> str:
                return importlib.util.decode_source(self.sources[name][1])

        finder: Any = next((f for f in sys.meta_path if type(f).__name__ == "ShippedSources"), None)
        if finder is None:
            sys.meta_path.append(finder := ShippedSources())  # Last: an installed copy wins.
        if finder.user != user:
            new = marshal.loads(zlib.decompress(user))
            if any(finder.sources.get(name, entry) != entry for name, entry in new.items()):
                for name in new:
                    sys.modules.pop(name, None)
                linecache.clearcache()
            finder.sources.update(new)
            finder.user = user
            importlib.invalidate_caches()
        if home[0] == socket.gethostname():  # The real files may have data files beside them.
            sys.path.extend(folder for folder in home[1] if folder not in sys.path)
        return pickle.loads(payload)

    return unpack


@functools.cache
def _own_sources() -> bytes:
    sources: Sources = {}
    for name in ("orca", "cloudpickle"):
        sources |= _read_package(Path(sys.modules[name].__file__ or "").parent)
    return zlib.compress(marshal.dumps(sources, 2))


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(each + os.sep for each in (*folders, *site.getsitepackages()))


def _is_users(file: str) -> bool:
    installed = file.startswith(_installed_folders()) or "-packages" + os.sep in file
    return not installed and "thirdparty_files" not in file


def _user_sources() -> tuple[list[str], Sources]:
    """Return the folders and texts of modules that are loaded, beside the script, or submitted."""
    places: dict[Path, None] = {}
    # A list of the thousands of pairs would set off the garbage collector.
    for name, module in sys.modules.copy().items():
        if "." in name or name in _NEVER_SHIPPED or not inspect.ismodule(module):
            continue
        attributes = getattr(module, "__dict__", {})
        paths = attributes.get("__path__") or [attributes.get("__file__")]
        for path in paths if hasattr(paths, "__iter__") else ():
            if isinstance(path, str) and _is_users(path) and Path(path).stem == name:
                places[Path(path).absolute()] = None
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = [Path(script).absolute().parent if script else Path.cwd()]
    folders += [Path(each) for each in sys.path if "userFiles-" in each or "localPyFiles" in each]
    for folder in folders:  # These may be imported only inside a creator.
        if folder.is_dir() and _is_users(str(folder) + os.sep):
            places |= dict.fromkeys(sorted(folder.glob("*.py")))
            places |= dict.fromkeys(each.parent for each in sorted(folder.glob("*/__init__.py")))
    sources: Sources = {}
    for entry in sys.path:
        if entry.endswith((".zip", ".egg", ".whl")) and _is_users(entry):
            sources = _read_archive(entry) | sources
    for place in places:
        if place.stem not in _NEVER_SHIPPED:
            sources = _read_package(place) | sources
    homes = {str(place.parent) for place in places if place.exists()}
    return sorted(homes), sources


def _named(files: Iterator[tuple[tuple[str, ...], str, bytes]]) -> Sources:
    """Name files by their path. Packages too large to be a user's own code are left out."""
    sources: Sources = {}
    size = 0
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        for parts, file, text in files:
            if (size := size + len(text)) > _MAX_PACKAGE_BYTES:
                return {}
            steps = [*parts[:-1], parts[-1].removesuffix(".py")]
            for depth in range(1, len(steps)):  # Folders without an __init__.py are packages too.
                sources.setdefault(".".join(steps[:depth]), ("__init__.py", b""))
            sources[".".join(steps).removesuffix(".__init__")] = (file, text)
    return sources


def _read_package(place: Path) -> Sources:
    archive = next((each for each in place.parents if each.is_file()), None)
    if archive is not None:
        found = _read_archive(str(archive), place.stem)
        return {name: entry for name, entry in found.items() if name.split(".")[0] == place.stem}
    files = sorted(place.rglob("*.py")) if place.is_dir() else [place] * (place.suffix == ".py")
    return _named((f.relative_to(place.parent).parts, str(f), f.read_bytes()) for f in files)


def _read_archive(path: str, also: str = "") -> Sources:
    def files() -> Iterator[tuple[tuple[str, ...], str, bytes]]:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                parts = tuple(name.split("/"))
                if name.endswith(".py") and (parts[0] == also or parts[0] not in _NEVER_SHIPPED):
                    yield parts, f"{path}/{name}", archive.read(name)

    return _named(files())


def require_picklable(named: Mapping[str, Any]) -> None:
    """Raise a TypeError that names the argument, and the variable in it, that cannot travel."""
    for argument, value in named.items():
        if (error := _pickling_error(value)) is not None:
            trail, culprit = _find_culprit(value, {id(value)})
            through = f" It uses {' -> '.join(map(repr, trail))}," if trail else " It is"
            raise TypeError(
                f"{argument} ({getattr(value, '__name__', type(value).__name__)}) cannot be sent "
                f"to the workers.{through} a {type(culprit).__name__}, which cannot be pickled. "
                "Create that inside the function, or pass plain values through config."
            ) from error


def _pickling_error(value: Any) -> Exception | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return error
    return None


def _find_culprit(value: Any, seen: set[int]) -> tuple[list[str], Any]:
    parts: dict[Any, Any] = {}
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        parts = {**used.globals, **used.nonlocals, "a default argument": value.__defaults__}
    elif inspect.ismethod(value):
        parts = {"self": value.__self__}
    elif isinstance(value, functools.partial):
        parts = {"func": value.func, "args": value.args, **value.keywords}
    elif isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif not type(value).__module__.startswith(("pyspark", "py4j", "threading")):
        parts = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")}
    for name, part in parts.items():
        if id(part) not in seen and _pickling_error(part) is not None:
            trail, culprit = _find_culprit(part, seen | {id(part)})
            return [name, *trail], culprit
    return [], value
