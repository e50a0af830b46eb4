import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmem
from jaxmem.config import OptimizerConfig, TrainConfig
from jaxmem.distributed import hosts, serialization
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.rollout.primary_host import create_primary_host_policy
from jaxmem.train.packing import WeightedSample
from jaxmem.train.sft import SFTTrainer
from jaxmem.types import Segment
from tests import multi_host

NUM_ROWS = 37  # Prime, so that no host count divides it.


def run_host(data_path):
    hosts.initialize_distributed()
    rows = [json.loads(line) for line in data_path.read_text().splitlines()]
    model = Decoder({}, DecoderConfig(128, 8, 8, 1, 1, 1, 8), jaxmem.make_mesh())
    samples = [WeightedSample(Segment.from_turn([1], [row["token"]] * 9), 1) for row in rows]
    trainer = SFTTrainer(
        model,
        samples,
        OptimizerConfig(),
        TrainConfig(row_length=32, microbatch_rows=1),
        num_epochs=1,
        rows_per_step=3,
        seed=0,
    )
    trained_tokens = [
        int(token)
        for index in range(trainer.num_steps)
        for batch in trainer.prepare_step(index, model).updates[0]
        for shard in (batch.targets.token * (batch.targets.weight > 0)).addressable_shards
        for token in np.ravel(shard.data)
        if token
    ]
    rollout_tokens, teacher_requests = [], []

    def create_environment(row):
        rollout_tokens.append(row["token"])
        return jaxmem.ToolEnv([{"role": "user", "content": str(row["token"])}], [])

    teacher = create_primary_host_policy(
        lambda: jaxmem.ScriptedPolicy(lambda request: teacher_requests.append(1) or "ok")
    )
    task = jaxmem.RowTask(rows, create_environment, lambda row, messages: int(messages[0]["content"]))
    rewards = [episode.rewards["reward"] for episode in jaxmem.roll_out(teacher, task, range(len(rows))).episodes]
    result = {
        "steps": trainer.num_steps,
        "trained": trained_tokens,
        "rollout_tokens": rollout_tokens,
        "teacher_requests": teacher_requests,
        "rewards": rewards,
    }
    data_path.with_name(f"{hosts.get_process_index()}.json").write_text(json.dumps(result))


@pytest.mark.parametrize("num_hosts", [2, 4])
def test_hosts_process_each_row_exactly_once(tmp_path, num_hosts):
    tokens, data_path = list(range(3, 3 + NUM_ROWS)), tmp_path / "rows.jsonl"
    data_path.write_text("".join(json.dumps({"token": token}) + "\n" for token in tokens))
    assert {result.status for result in multi_host.run_hosts(num_hosts, run_host, data_path)} == {0}
    results = [json.loads((tmp_path / f"{host}.json").read_text()) for host in range(num_hosts)]
    assert len({result["steps"] for result in results}) == 1
    assert sorted(token for result in results for token in result["trained"]) == sorted(tokens * 9)
    assert sorted(token for result in results for token in result["rollout_tokens"]) == tokens
    assert all(
        len(result["rollout_tokens"]) >= NUM_ROWS // num_hosts and result["rewards"] == tokens for result in results
    )
    assert sum(len(result["teacher_requests"]) for result in results) == NUM_ROWS


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"JAXMEM_HOSTS": "many"}, "JAXMEM_HOSTS"),
        ({"JAXMEM_HOSTS": "2", "JAXMEM_HOST": "2"}, "JAXMEM_HOST must"),
        ({"JAXMEM_HOSTS": "2", "JAXMEM_HOST": "1", "JAX_COORDINATOR_ADDRESS": ""}, "JAX_COORDINATOR_ADDRESS"),
    ],
)
def test_invalid_host_variable_is_named_in_error(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(jaxmem.InputError, match=message):
        hosts.initialize_distributed()


@dataclass
class Pair:
    first: object
    second: object


KEYS = st.integers() | st.text(st.characters(exclude_categories=())) | st.sampled_from(["dict", "array"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | KEYS,
    lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(KEYS, x) | st.builds(Pair, x, x),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES)
def test_serialization_round_trip(value):
    assert repr(serialization.decode(serialization.encode(value, [Pair]), [Pair])) == repr(value)


def test_arrays_round_trip_and_unlisted_classes_become_strings():
    original = np.arange(6, dtype=np.int32).reshape(2, 3).T
    array, text = serialization.decode(serialization.encode([original, Pair(1, 2)]))
    np.testing.assert_array_equal(array, original, strict=True)
    assert text == "Pair(first=1, second=2)"
