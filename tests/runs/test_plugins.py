"""A plugin is loaded from, and identified by, its file and the user's modules that it imports."""

import sys

import pytest

from jaxmem.runs.plugins import get_imported_sources, load_plugin_callable


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write_files(directory, files):
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)


def test_imports_are_found_transitively_and_exclude_installed_packages(tmp_path):
    files = {
        "main.py": "import json, numpy, jaxmem.errors, rubric.weights\ndef score():\n    import deferred\n",
        "deferred.py": "from namespace.inner.leaf import VALUE\nimport not_installed\n",
        "namespace/inner/leaf.py": "VALUE = 1\n",
        "rubric/__init__.py": "",
        "rubric/weights.py": "from . import scale\n",
        "rubric/scale.py": "import rubric.weights\n",
        "unused.py": "",
    }
    write_files(tmp_path, files)
    sources = get_imported_sources("task.reward", f"{tmp_path}/main.py:score")
    assert list(sources) == ["deferred", "namespace.inner.leaf", "rubric", "rubric.scale", "rubric.weights"]
    assert sources["rubric.weights"] == files["rubric/weights.py"].encode()


@pytest.mark.parametrize("is_package", [False, True])
def test_changed_import_is_reloaded_in_the_same_process(tmp_path, monkeypatch, is_package):
    source = f"from {'.' * is_package}threshold import VALUE\ndef score():\n    return VALUE\n"
    write_files(tmp_path / "graders", {"__init__.py": "", "entry.py": source, "threshold.py": "VALUE = 1\n"})
    monkeypatch.syspath_prepend(tmp_path)
    path = "graders.entry:score" if is_package else f"{tmp_path}/graders/entry.py:score"
    assert load_plugin_callable("task.reward", path)() == 1
    (tmp_path / "graders" / "threshold.py").write_text("VALUE = 200\n")
    assert load_plugin_callable("task.reward", path)() == 200


def test_scripts_in_two_directories_import_their_own_modules(tmp_path):
    for name in ("first", "second"):
        source = "from settings import NAME\ndef get_name():\n    return NAME\n"
        write_files(tmp_path / name, {"entry.py": source, "settings.py": f"NAME = {name!r}\n"})
    for name in ("first", "second", "first"):
        assert load_plugin_callable("task.reward", f"{tmp_path}/{name}/entry.py:get_name")() == name
