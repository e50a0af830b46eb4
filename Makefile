BIN := .venv/bin
# The uv on the PATH, or else a private copy that the rule below installs. A pyenv shim does not count:
# it runs only under the Python version that it was installed with.
UV := $(or $(shell command -v uv | grep -v /shims/),.uv/bin/uv)
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# uv installs no bytecode. Unless the first import may cache it, every process compiles JAX and PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-all smoke lint docs

quickstart: .venv/.installed
	$(BIN)/jaxmem run quickstart --out runs/quickstart

test: lint
	$(PYTEST)

test-all: lint
	$(PYTEST) -m ''

# The oldest supported environment: jaxmem is not installed, and runs from the checkout.
# pyenv, where it is installed, hides Python 3.12 unless PYENV_VERSION selects it.
smoke: .venv/pyvenv.cfg | $(UV)
	PYENV_VERSION=3.12 $(UV) venv --quiet --clear --no-project --python 3.12 .venv/oldest
	$(UV) pip install --quiet --python .venv/oldest -r pyproject.toml --override tests/oldest-versions.txt pytest pytest-xdist
	.venv/oldest/bin/pytest -n 2 --noconftest tests/smoke.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python -m docs.generate_reference

# From the root directory, since pyenv's python3 fails here unless it has the version in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

# uv reads .python-version, and downloads that interpreter if the machine lacks it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/.installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable .
	touch $@

.venv/.installed-dev: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --editable '.[dev]'
	touch $@ .venv/.installed
