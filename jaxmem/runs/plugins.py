"""Loads plugins: user code that a recipe names as "file.py:name" or "package.module:name"."""

import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from jaxmem.errors import InputError
from jaxmem.rollout.episode import format_error
from jaxmem.runs.plugin_imports import find_user_imports


class _Plugin(NamedTuple):
    module: ModuleType
    files: dict[str, Path]  # Source file by module name: first this module, then those that it imports.
    sources: dict[str, bytes]  # Their content when the module was loaded.

    def is_current(self) -> bool:
        return all(path.exists() and path.read_bytes() == self.sources[name] for name, path in self.files.items())


_plugins: dict[str, _Plugin] = {}  # By absolute file path or module name.
_script_directories: set[str] = set()  # The entries that were added to sys.path.


def load_plugin_callable(key: str, path: str) -> Callable[..., Any]:
    """Return the function or class that `path` names. `key` is the recipe key, for error messages."""
    plugin_callable = getattr(_load_plugin(key, path).module, path.rpartition(":")[2], None)
    if not callable(plugin_callable):
        raise InputError(f"{key} = {path!r}: there is no function or class of that name")
    return plugin_callable


def get_plugin_identity(key: str, path: str) -> tuple[str, bytes]:
    """Return the callable's name and its file's content, so the file may move. jaxmem's plugins use only `path`."""
    plugin = _load_plugin(key, path)
    return (path.rpartition(":")[2], plugin.sources[plugin.module.__name__]) if plugin.sources else (path, b"")


def get_imported_sources(key: str, path: str) -> dict[str, bytes]:
    """Return the source code, by module name, of the user's modules that the plugin at `path` imports."""
    plugin = _load_plugin(key, path)
    return {name: source for name, source in plugin.sources.items() if name != plugin.module.__name__}


def _load_plugin(key: str, path: str) -> _Plugin:
    """Load the module once, and again after its file or a file that it imports has changed."""
    location, _, name = path.rpartition(":")
    if not (location and name):
        raise InputError(f'{key} = {path!r}: expected "file.py:name" or "package.module:name"')
    is_script = location.endswith(".py")
    location = str(Path(location).absolute()) if is_script else location
    if location in _plugins and _plugins[location].is_current():
        return _plugins[location]
    for stale_location in [other for other, plugin in _plugins.items() if not plugin.is_current()]:
        _unload_modules(_plugins.pop(stale_location))
    invalidate_caches()
    try:
        module = _run_script(Path(location)) if is_script else import_module(location)
    except Exception as error:
        is_unreadable = isinstance(error, OSError) and error.filename == location
        reason = getattr(error, "strerror", None) if is_unreadable else None
        raise InputError(f"{key} = {path!r}: {reason or format_error(error)}") from error
    files = {}
    if not module.__name__.startswith("jaxmem.") and getattr(module, "__file__", None):
        files = {module.__name__: Path(str(module.__file__))} | find_user_imports(module)
    _plugins[location] = _Plugin(module, files, {name: file.read_bytes() for name, file in files.items()})
    return _plugins[location]


def _unload_modules(plugin: _Plugin) -> None:
    for name in plugin.files.keys() - {"__main__"}:
        sys.modules.pop(name, None)


def _run_script(path: Path) -> ModuleType:
    """Execute the file as a module that can import the files in its directory."""
    source, directory = path.read_bytes(), str(path.parent)
    # Another script's directory may hold modules of the same names. Those in this directory take precedence.
    for plugin in _plugins.values():
        for name, file in plugin.files.items():
            top_level_name = name.partition(".")[0]
            is_shadowed = any((path.parent / f"{top_level_name}{suffix}").exists() for suffix in ("", ".py"))
            if is_shadowed and not file.is_relative_to(directory):
                sys.modules.pop(name, None)
    if directory not in sys.path or directory in _script_directories:
        other_directories = [entry for entry in sys.path if entry in _script_directories - {directory}]
        _script_directories.add(directory)
        sys.path[:] = [entry for entry in sys.path if entry not in _script_directories]
        sys.path += [directory, *other_directories]
    spec = spec_from_file_location(f"jaxmem_plugin_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module
