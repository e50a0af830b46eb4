import signal

import jax
import numpy as np
import pytest

import jaxmem
from tests import multi_host
from tests.train.fixed_grpo import run_host, train_and_sample


def run_two_hosts(model_directory, output_directory, kill_step=None):
    """Return the set of exit statuses."""
    hosts = multi_host.run_hosts(2, run_host, model_directory, output_directory, kill_step, device_count=2)
    return {host.status for host in hosts}


@pytest.fixture(scope="module")
def two_host_result(toy_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("two")
    assert run_two_hosts(toy_directory, output_directory) == {0}
    return dict(np.load(output_directory / "result.npz"))


def test_eight_devices_and_two_hosts_match_single_device(
    toy_directory, tmp_path, one_device, eight_devices, two_host_result
):
    expected = train_and_sample(toy_directory, tmp_path / "one", one_device)
    initial = jax.device_get(jaxmem.load_model(toy_directory, mesh=one_device).params)
    initial_weights = np.concatenate([np.ravel(x) for x in jax.tree.leaves(initial)])
    assert np.abs(expected["weights"] - initial_weights).mean() > 5e-5
    for result in (train_and_sample(toy_directory, tmp_path / "eight", eight_devices), two_host_result):
        for name in ("weights", "steps", "tokens"):
            np.testing.assert_allclose(result[name], expected[name], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_resume_on_two_hosts_after_kill_is_exact(toy_directory, tmp_path, two_host_result):
    assert run_two_hosts(toy_directory, tmp_path, kill_step=3) == {-signal.SIGKILL}
    assert run_two_hosts(toy_directory, tmp_path) == {0}
    resumed = dict(np.load(tmp_path / "result.npz"))
    assert resumed["steps"][0, 0] in (2, 3)  # The second save may have been in progress.
    np.testing.assert_array_equal(resumed["weights"], two_host_result["weights"])
    np.testing.assert_array_equal(resumed["steps"], two_host_result["steps"][-len(resumed["steps"]) :])
