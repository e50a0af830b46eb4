"""Static discovery of the user modules that a plugin imports."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType


def find_user_imports(module: ModuleType) -> dict[str, Path]:
    """Return the source file, by module name, of each user module that `module` imports, directly or not.

    Imports inside functions count. The standard library, jaxmem and installed packages do not, except for
    the package that contains `module`.
    """
    # A directory with package metadata, such as site-packages, holds installed packages.
    search_path = [entry for entry in sys.path if not any(Path(entry).glob("*.dist-info"))]
    plugin_package = (module.__package__ or "").partition(".")[0]

    def find_module(name: str) -> ModuleSpec | None:
        parent_name, _, child_name = name.rpartition(".")
        if parent_name:
            parent = find_module(parent_name)
            locations = parent and parent.submodule_search_locations
            # Without the parent's name, a namespace package does not need its parent in sys.modules.
            return PathFinder.find_spec(child_name, list(locations)) if locations else None
        if name == "jaxmem" or name in sys.stdlib_module_names:
            return None
        return sys.modules[name].__spec__ if name == plugin_package else PathFinder.find_spec(name, search_path)

    files: dict[str, Path] = {}
    pending = [module.__package__ or "", *_list_imports(Path(str(module.__file__)), module.__package__ or "")]
    visited = {"", module.__name__}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        pending.append(parent_name := name.rpartition(".")[0])
        spec = find_module(name)
        if spec and spec.origin and spec.origin.endswith(".py"):
            files[name] = Path(spec.origin)
            pending += _list_imports(files[name], name if spec.submodule_search_locations else parent_name)
    return dict(sorted(files.items()))


def _list_imports(path: Path, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that the file's import statements could load as a module."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # Python reports it if the import is ever executed.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base_name = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base_name}.{alias.name}" for alias in node.names)
