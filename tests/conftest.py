import gc
import os
import sys
from pathlib import Path

# All must be set before JAX starts.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"  # Keeps Google's storage clients from querying a metadata server.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Compilation dominates the time of toy models. This skips LLVM's optimizations, but not XLA's own.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# On toy tensors, OpenMP and BLAS threads only spin while they wait for a busy core.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import jax
import pytest
from huggingface_hub.constants import HF_HOME

from jaxmem.cli import main
from jaxmem.distributed.sharding import make_mesh
from tests import toy
from tests.retrieval_run import finished, recipe, run  # noqa: F401

jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def one_device():
    return make_mesh(devices=jax.devices()[:1])


@pytest.fixture(scope="session")
def eight_devices():
    return make_mesh(fsdp=4, tensor=2, devices=jax.devices("cpu"))


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets. Tests that need it skip without it, except in CI."""
    directory = os.environ.get("JAXMEM_DATA", "")
    if directory and Path(directory).is_dir():
        return Path(directory).resolve()
    (pytest.fail if os.environ.get("CI") else pytest.skip)("JAXMEM_DATA does not name a directory")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all xdist workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def share_compilation_cache(shared_directory):
    """Workers and the commands that they start compile each program once. The cache starts empty."""
    os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = str(shared_directory / "cache"), HF_HOME
    jax.config.update("jax_compilation_cache_dir", str(shared_directory / "cache" / "jaxmem" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(items):
    """Start with the directories whose files take longest, so that no xdist worker idles at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("workflows", "runs", "train", "hf"))


def pytest_collection_finish():
    """Imported libraries and JAX's caches hold millions of objects, which each full collection traverses."""
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def toy_directory(tmp_path_factory):
    """A random Qwen3 whose embedding has 200 more rows than its tokenizer has tokens."""
    return toy.save_decoder(tmp_path_factory.mktemp("toy"), "qwen3", unused_row_count=200)


@pytest.fixture(scope="session")
def moe_directory(tmp_path_factory):
    """A random Qwen3-MoE, with 2 of 8 experts for each token."""
    return toy.save_moe(tmp_path_factory.mktemp("moe"))


@pytest.fixture(scope="session")
def toy_model(toy_directory, one_device):
    """The toy Qwen3 with SID tokens, whose rows differ enough to give SIDs clearly different scores."""
    return toy.load_sid_model(toy_directory, one_device)


@pytest.fixture
def compiled():
    """The names of the functions that get compiled, in order."""
    names = []

    def record_compilation(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"].removeprefix("jit(").removesuffix(")"))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture
def command(monkeypatch, capfd):
    """A function that runs the CLI in this process and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["jaxmem", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capfd.readouterr()

    return run_command
