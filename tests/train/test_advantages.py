import numpy as np

from jaxmem.train.advantages import compute_group_advantages
from jaxmem.types import Episode


def compute_advantages(*rewards, standardize=True):
    return compute_group_advantages([Episode((), {"r": reward}) for reward in rewards], {"r": 1.0}, standardize)


def test_equal_rewards_give_zero_advantage():
    for standardize in (True, False):
        assert compute_advantages(*[0.35] * 8, standardize=standardize).tolist() == [0.0] * 8
        assert compute_advantages(0.1 + 0.2, 0.3, standardize=standardize).tolist() == [0.0] * 2


def test_missing_reward_is_excluded():
    np.testing.assert_allclose(compute_advantages(3, None, 1, np.nan, 2), [1, np.nan, -1, np.nan, 0], atol=1e-5)


def test_named_rewards_are_standardized_separately():
    group = [Episode((), {"big": big, "small": small}) for big, small in [(100, 0), (200, 0.2), (300, 0.1)]]
    np.testing.assert_allclose(compute_group_advantages(group, {"big": 1, "small": 0.5}), [-1.5, 0.5, 1], atol=1e-4)


def test_dr_grpo_only_centers():
    assert compute_advantages(10, 0, 2, standardize=False).tolist() == [6, -4, -2]
