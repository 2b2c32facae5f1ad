"""Pickles that carry source code: orca's, and that of the user's modules that are not installed.

The same pickle works on Ray workers, classic Spark and Spark Connect. It changes no session and
writes no file, and a module that was edited since the last pickle is imported afresh. A worker uses
its installed orca only if the source matches the driver's exactly. Otherwise it uses the shipped
orca for every module.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import marshal
import os
import site
import socket
import sys
import sysconfig
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from orca._runtime import pickling
from orca._runtime.cluster import torch_pickles

# Maps a module's name to its file name and its source text.
Sources = dict[str, tuple[str, bytes]]
_Files = Iterator[tuple[tuple[str, ...], str, bytes]]
_MAX_PACKAGE_BYTES = 4 << 20
# Source text that defines ``unpack``, which loads what ``pack_bare`` returns.
BARE = """
import marshal, types
def unpack(content):
    code, arguments = marshal.loads(content)
    return types.FunctionType(code, globals())(*arguments)
"""
_NEVER_SHIPPED = {"__main__", "__mp_main__", "pyspark", "py4j", "ray", "orca", "cloudpickle"}


class PickleWithSources:
    """Wraps a value so that unpickling it installs the sources, and returns the plain value.

    ``carry`` may return a stand-in for the sources' bytes, which must unpickle as those bytes.
    """

    def __init__(self, value: object, carry: Callable[[bytes], object] = bytes) -> None:
        self._value = value
        self._carry = carry

    def __reduce__(self) -> tuple[Any, ...]:
        folders, sources = _user_sources()
        own = self._carry(_own_sources())
        user = self._carry(_compress(marshal.dumps(sources, 2)))
        home = (socket.gethostname(), folders)
        return _make_unpacker(), (own, user, home, _payload(self._value, {}))


@functools.lru_cache(1)  # The sources seldom change between calls.
def _compress(content: bytes) -> bytes:
    return zlib.compress(content, 1)


class _Override:
    """Reduces torch's modules and code objects, and notes the script's classes, for one pickle."""

    def __init__(self) -> None:
        self._of_torch = torch_pickles.Reducer()
        # The top-level classes of the user's script that were pickled so far.
        self.script_classes: list[type] = []

    def __call__(self, value: Any, usual: pickling.Reducer) -> Any:
        is_class = issubclass(type(value), type)
        if is_class and value.__module__ == "__main__" and value.__qualname__ == value.__name__:
            self.script_classes.append(value)
        if not inspect.iscode(value):
            return self._of_torch(value) or usual(value)
        # cloudpickle blanks the file's name, and with it the user's lines in a traceback.
        rebuild, parts = cloudpickle.Pickler.dispatch_table[type(value)](value)
        return rebuild, tuple(value.co_filename if p == "<dynamic-code>" else p for p in parts)


def dumps(value: object) -> bytes:
    """Return a pickle without the sources."""
    return pickling.dumps(value, _Override())


def _payload(value: object, reducers: pickling.Reducers) -> bytes:
    """Return a pickle of a value, and of the script's classes that it uses."""
    override = _Override()
    # The list is filled while the value is pickled, before its own turn.
    return pickling.dumps((value, override.script_classes), override, reducers)


def pack(value: object) -> bytes:
    """Return a pickle of ``value`` that loads even where the sources are not installed."""
    return cloudpickle.dumps(PickleWithSources(value))


def pack_bare(value: object) -> bytes:
    """Return bytes that ``BARE`` loads in a new Python of this version, with no packages."""
    unpack, arguments = PickleWithSources(value).__reduce__()
    return marshal.dumps((unpack.__code__, arguments))


def pack_onward(value: object, reducers: pickling.Reducers) -> bytes:
    """Act like ``pack_bare`` on a worker, using the sources that the worker last received."""
    finders: Any = (each for each in sys.meta_path if type(each).__name__ == "ShippedSourceFinder")
    finder = next(each for each in finders if "orca" not in each.sources)
    arguments = (finder.own, finder.user, finder.home, _payload(value, reducers))
    return marshal.dumps((_make_unpacker().__code__, arguments))


def _make_unpacker() -> Callable[..., object]:
    # Nested, and with its own imports, so that it is pickled whole instead of by name.
    def unpack(own: bytes, user: bytes, home: tuple[str, list[str]], payload: bytes) -> object:
        import importlib.util
        import linecache
        import marshal
        import os
        import pickle
        import socket
        import sys
        import zlib
        from importlib.machinery import ModuleSpec

        class ShippedSourceFinder:
            def __init__(self, sources: Sources) -> None:
                self.sources = sources
                self.own = b""
                self.user = b""
                self.home = home
                # The names that were added to __main__.
                self.named: set[str] = set()

            def find_spec(self, name: str, path: object, target: object = None) -> Any:
                if name in self.sources:
                    file = self.sources[name][0]
                    loader: Any = self
                    package = file.endswith("__init__.py")
                    spec = ModuleSpec(name, loader, origin=file, is_package=package)
                    spec.has_location = True
                    return spec
                if name.startswith("orca.") and "orca" in self.sources:  # Only another orca has it.
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                return None

            def create_module(self, spec: object) -> None:
                return None

            def exec_module(self, module: ModuleType) -> None:
                file, text = self.sources[module.__name__]
                exec(compile(text, file, "exec"), module.__dict__)

            def get_source(self, name: str) -> str:
                return importlib.util.decode_source(self.sources[name][1])

        def use_one_orca(orca: Sources) -> None:
            found: Any = importlib.util.find_spec("orca")
            try:
                there = os.path.dirname(orca["orca"][0])
                here = os.path.dirname(found.origin)
                read = found.loader.get_data
                if all(read(here + f.removeprefix(there)) == text for f, text in orca.values()):
                    return  # The installed files are compiled already.
            except (AttributeError, TypeError, OSError):  # There is none, or it lacks a file.
                pass
            if "orca" in sys.modules:
                raise ImportError(
                    f"A worker on {socket.gethostname()} has already imported another orca than "
                    f"the driver's, from {found.origin}. Install the driver's there, or none."
                )
            sys.meta_path.insert(0, ShippedSourceFinder(orca))

        if home[0] == socket.gethostname():  # The real files may have data files beside them.
            sys.path.extend(folder for folder in home[1] if folder not in sys.path)
        finders: Any = (f for f in sys.meta_path if type(f).__name__ == "ShippedSourceFinder")
        finder = next((each for each in finders if "orca" not in each.sources), None)
        if finder is None:
            sys.meta_path.append(finder := ShippedSourceFinder({}))  # Last: what is installed wins.
        if finder.own != own:
            orca, pickler = marshal.loads(zlib.decompress(own))
            use_one_orca(orca)
            finder.sources.update(pickler)
            finder.own = own
        if finder.user != user:
            new = marshal.loads(zlib.decompress(user))
            if any(finder.sources.get(name, entry) != entry for name, entry in new.items()):
                for name in new:
                    sys.modules.pop(name, None)
                linecache.clearcache()
            finder.sources.update(new)
            finder.user = user
            importlib.invalidate_caches()
        finder.home = home
        value, script_classes = pickle.loads(payload)
        # Plain pickle finds a class by its name, as when a DataLoader's process sends a batch.
        main = sys.modules["__main__"]
        for kind in script_classes:
            if kind.__name__ in finder.named or not hasattr(main, kind.__name__):
                setattr(main, kind.__name__, kind)
                finder.named.add(kind.__name__)
        return value

    return unpack


@functools.cache
def _own_sources() -> bytes:
    folders = (Path(sys.modules[name].__file__ or "").parent for name in ("orca", "cloudpickle"))
    return zlib.compress(marshal.dumps([_read_package(each) for each in folders], 2))


def own_files() -> dict[str, bytes]:
    """Return orca's source files by their paths within its folder, which may be in an archive."""
    home = Path(sys.modules["orca"].__file__ or "").parent
    found = _read_package(home).values()
    return {os.path.relpath(file, home): text for file, text in found}


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(each + os.sep for each in (*folders, *site.getsitepackages()))


def _is_users(file: str) -> bool:
    installed = file.startswith(_installed_folders()) or "-packages" + os.sep in file
    return not installed and "thirdparty_files" not in file


def _is_own_place(path: object) -> bool:
    """Whether a file or folder is the user's, and not a package that ``pip --target`` put there."""
    return (
        isinstance(path, str) and _is_users(path) and not any(Path(path).parent.glob("*.dist-info"))
    )


def users_modules() -> set[str]:
    """Return the names of the top-level modules that are loaded, and not installed."""
    names = {name for name in sys.modules.copy() if "." not in name and is_users_module(name)}
    return names - {"__main__"}


def is_users_module(name: str) -> bool:
    """Whether a top-level module is the script, or comes from files that are not installed."""
    if name in _NEVER_SHIPPED:
        return name == "__main__"
    if name in sys.modules:
        attributes = getattr(sys.modules[name], "__dict__", {})
        paths = attributes.get("__path__") or [attributes.get("__file__")]
        named = inspect.ismodule(sys.modules[name]) and attributes.get("__name__") == name
        return named and hasattr(paths, "__iter__") and any(map(_is_own_place, paths))
    spec = importlib.util.find_spec(name)
    paths = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
    return any(map(_is_own_place, paths or ()))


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
            sources = _named(_archived(entry, lambda top: top not in _NEVER_SHIPPED)) | sources
    for place in places:
        if place.stem not in _NEVER_SHIPPED:
            sources = _read_package(place) | sources
    homes = {str(place.parent) for place in places if place.exists()}
    return sorted(homes), sources


def _named(files: _Files) -> Sources:
    """Key source files by their module names. A package too large to be user code is left out."""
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
        return _named(_archived(str(archive), lambda top: top == place.stem))
    files = sorted(place.rglob("*.py")) if place.is_dir() else [place] * (place.suffix == ".py")
    return _named((f.relative_to(place.parent).parts, str(f), f.read_bytes()) for f in files)


def _archived(path: str, wanted: Callable[[str], bool]) -> _Files:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            parts = tuple(name.split("/"))
            if name.endswith(".py") and wanted(parts[0].removesuffix(".py")):
                yield parts, f"{path}/{name}", archive.read(name)
