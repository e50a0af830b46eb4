import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel_contains_all_package_files(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "jaxmem", source / "jaxmem", ignore=shutil.ignore_patterns("__pycache__"))
    expected_files = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )

    (wheel,) = (source / "dist").iterdir()
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert wheel_files == set(expected_files)
