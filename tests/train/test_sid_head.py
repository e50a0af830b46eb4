import numpy as np

from jaxmem.config import TrainConfig
from jaxmem.train.sft import build_sft_samples
from jaxmem.train.sid_head import fit_level_shifts, fit_sid_head
from jaxmem.types import Episode, Segment
from tests import toy


def test_fit_recovers_sids_and_changes_only_sid_head(toy_directory, eight_devices):
    model = toy.load_sid_model(toy_directory, eight_devices, untie=True)
    rng = np.random.default_rng(0)
    prompts = rng.integers(3, 600, (8, 5))
    sid_tokens = 600 + rng.integers(0, toy.SPACE.levels, (8, 3)) + toy.SPACE.level_offsets
    same_level = np.repeat(range(3), toy.SPACE.levels) == np.arange(3)[:, None]
    segments = [Segment.from_turn(p, a, same_level) for p, a in zip(prompts.tolist(), sid_tokens.tolist(), strict=True)]

    fitted = fit_sid_head(
        model, build_sft_samples([Episode((s,)) for s in segments * 10], {}), TrainConfig(row_length=32)
    )

    logits = np.asarray(fitted.logits(np.hstack([prompts, sid_tokens])))[:, 4:7, 600:612]
    assert (600 + np.where(same_level, logits, -np.inf).argmax(-1)).tolist() == sid_tokens.tolist()
    toy.assert_trees_close(fitted.params | {"sid_head": 0}, model.params | {"sid_head": 0}, 0)


def test_level_shifts_select_token_type_and_preserve_within_level_logits(toy_directory, one_device):
    model = toy.load_sid_model(toy_directory, one_device, untie=True)
    tokens = np.array([[5, 90, 17, 601, 607, 609, 2]])
    segment = Segment.from_turn(tokens[0, :3].tolist(), tokens[0, 3:].tolist())
    shifted = fit_level_shifts(model, build_sft_samples([Episode((segment,))] * 100, {}), TrainConfig(row_length=32))

    before, after = (np.asarray(m.logits(tokens))[0, 2:6, :612] for m in (model, shifted))
    level_starts = [600, 605, 609]
    assert np.digitize(before.argmax(1), level_starts).tolist() != [1, 2, 3, 0]
    assert np.digitize(after.argmax(1), level_starts).tolist() == [1, 2, 3, 0]
    for change in np.split(after - before, level_starts, axis=1):
        assert np.ptp(change, axis=1).max() < 1e-4
