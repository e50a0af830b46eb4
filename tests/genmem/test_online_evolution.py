import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jaxmem import Bank, InputError, ScriptedPolicy
from jaxmem.config import Planner, Recipe
from jaxmem.envs.tasks import SingleTurnEnv
from jaxmem.genmem.online_evolution import evolve_batch
from jaxmem.genmem.task_instance import filter_held_out_instances
from jaxmem.memory.bank import NewEntry, Source
from jaxmem.memory.journal import Journal
from jaxmem.memory.overlay import Overlay
from jaxmem.sid.space import SidSpace
from jaxmem.workflows.genmem import roles
from tests.genmem import doubles

SPACE = SidSpace((5, 4, 3), "toy")
DISK_SID = doubles.compute_sid("disk", SPACE.levels)


@pytest.fixture
def create_bank(tmp_path):
    entry = NewEntry(DISK_SID, "free space", [Source("first", "free space", ["disk is full"])])
    return lambda name="bank": Bank.create(tmp_path / name, SPACE, [entry])


def make_stream(seed, answers):
    rng = random.Random(seed)
    prompts = [f"{rng.choice(['disk', 'net', 'cpu'])} question {index}" for index in range(len(answers))]
    return doubles.make_instances(*({"prompt": p, "answer": a} for p, a in zip(prompts, answers, strict=True)))


def get_histories(bank):
    return {entry.sid: [(r.text, r.note) for r in bank.history(entry.sid)] for entry in bank.entries()}


def test_revision_keeps_sid(create_bank):
    bank, evolver_policy = (
        create_bank(),
        doubles.ScriptedEvolverPolicy(SPACE.levels, lambda trajectory, old: "all about baking bread"),
    )
    evolve_batch(
        doubles.create_agent(evolver_policy),
        bank,
        "s",
        0,
        doubles.make_instances({"prompt": "disk slow", "answer": "x"}),
        0.05,
    )
    (entry,) = bank.entries()
    assert (entry.codes, entry.text, entry.version) == (DISK_SID, "all about baking bread", 2)
    assert bank.find("first") == entry and bank.get_source_sids() == {"first": DISK_SID}


def test_reference_answer_does_not_affect_evolver(create_bank):
    # With the first references, scores drop from all correct to all incorrect, as after a harmful revision.
    references = [["a guess"] * 24 + ["SECRET"] * 8, ["SECRET"] * 32, ["a guess"] * 32]
    outcomes, scores = [], []
    for index, answers in enumerate(references):
        bank, instances = create_bank(str(index)), make_stream(0, answers)
        evolver_policy = doubles.ScriptedEvolverPolicy(
            SPACE.levels, lambda text, old: text if "question 2" in text else old or "new"
        )
        for first in range(0, 32, 2):
            evolve_batch(doubles.create_agent(evolver_policy), bank, "s", first, instances[first : first + 2], 0.5)
        outcomes.append((get_histories(bank), evolver_policy.requests))
        scores.append(sum(episode.played.score for episode in Journal(bank).episodes()))
    assert scores == [24, 0, 32]
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert "SECRET" not in repr(outcomes) and len(outcomes[0][0]) == 3


def test_task_is_scored_before_its_write(create_bank):
    bank, evolver_policy = create_bank(), doubles.ScriptedEvolverPolicy(SPACE.levels, lambda trajectory, old: "say yes")
    agent = doubles.create_agent(
        evolver_policy, lambda request: "yes" if "say yes" in request.messages[1]["content"] else "no"
    )
    for position in range(2):
        evolve_batch(agent, bank, "s", position, doubles.make_instances({"prompt": "net down", "answer": "yes"}), 0.05)
    assert [(e.played.score, e.operation) for e in Journal(bank).episodes()] == [(0, "insert"), (1, "keep")]


@pytest.mark.parametrize("seed", range(3))
def test_batch_writes_match_sequential_writes(create_bank, seed):
    instances = make_stream(seed, ["x"] * 12)
    batch_bank = create_bank("together")
    sequential_bank = create_bank("singly")
    evolver_policy = doubles.ScriptedEvolverPolicy(SPACE.levels)
    evolve_batch(doubles.create_agent(evolver_policy), batch_bank, "s", 0, instances, 0.05)
    for position, instance in enumerate(instances):
        evolve_batch(
            doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels)),
            sequential_bank,
            "s",
            position,
            [instance],
            0.05,
        )
    assert get_histories(batch_bank) == get_histories(sequential_bank)
    assert len(evolver_policy.requests) <= 2 * 2 * len(instances)
    for entry in batch_bank.entries():
        for revision in batch_bank.history(entry.sid)[entry.codes == DISK_SID :]:
            episode = Journal(batch_bank).episode_of(entry.sid, revision.version)
            assert revision.text.endswith(episode.played.trajectory)


def test_concurrent_write_is_not_overwritten(create_bank):
    bank = create_bank()

    def revise_entry(trajectory, old):
        if old == "free space":
            with Bank.open(bank.path) as other:
                other.put(DISK_SID, "a person's note")
        return f"{old} + more"

    instances = doubles.make_instances({"prompt": "disk slow", "answer": "x"})
    evolve_batch(
        doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels, revise_entry)), bank, "s", 0, instances, 0.05
    )
    assert bank.get(DISK_SID).text == "a person's note + more"


def test_evolution_stops_when_another_writer_always_conflicts(create_bank):
    bank = create_bank()

    def revise_entry(trajectory, old):
        if bank.revision < 50:
            bank.put(DISK_SID, f"edit {bank.revision}")
        return "lesson"

    agent = doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels, revise_entry))
    with pytest.raises(InputError, match=r"tasks 1 to 1 in each of 8 attempts"):
        evolve_batch(agent, bank, "s", 0, doubles.make_instances({"prompt": "disk slow", "answer": "x"}), 0.05)
    assert (bank.get(DISK_SID).text, Journal(bank).cursor("s")) == ("edit 7", 0)


def test_recipe_seed_determines_samples(create_bank):
    def collect_seeds(seed, bank_name):
        seeds, agent = [], doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels))
        policy = ScriptedPolicy(lambda request: seeds.append(request.seed) or "a guess")
        context = SimpleNamespace(
            recipe=Recipe().model_copy(update={"seed": seed, "planner": Planner(style="react")}),
            task_loader=SimpleNamespace(create_row_task=lambda rows: agent.planner.task),
            create_policy=lambda role: policy,
        )
        agent = replace(agent, planner=roles.create_planner_runner(context, policy))
        bank, instances = create_bank(bank_name), make_stream(0, "x")
        evolve_batch(agent, bank, "s", 0, instances, 0.05)
        agent.planner.run_episodes(instances)
        agent.run_episodes(instances, [Overlay.of(bank)])
        roles.create_annotator(context, "judge").generate_ratings("Judge.", ["subject"])
        return seeds

    first, repeated, other = collect_seeds(1, "a"), collect_seeds(1, "b"), collect_seeds(2, "c")
    assert first == repeated and len(first) == 4 and set(first).isdisjoint(other)


class DoorEnv(SingleTurnEnv):
    """An environment that reports success itself: the reply "push" opens the door."""

    def step(self, reply):
        object.__setattr__(self, "opened", reply.text == "push")
        return super().step(reply)

    def verdict(self):
        return self.opened


@pytest.mark.parametrize(("significance", "reverted_texts"), [(0.05, ["free space"]), (0, [])])
def test_harmful_revision_is_reverted(create_bank, significance, reverted_texts):
    bank = create_bank()
    evolver_policy = doubles.ScriptedEvolverPolicy(
        SPACE.levels, lambda trajectory, old: "nonsense" if "task 5" in trajectory else old
    )
    agent = doubles.create_agent(
        evolver_policy,
        lambda request: "push" if "free space" in request.messages[1]["content"] else "pull",
        lambda row: DoorEnv(row["prompt"]),
    )
    for position in range(12):
        instances = doubles.make_instances({"prompt": f"disk task {position}", "answer": "push"})
        evolve_batch(agent, bank, "s", position, instances, significance)
    assert [revision.text for revision in bank.history(DISK_SID)] == ["free space", "nonsense", *reverted_texts]
    assert [episode.played.verdict for episode in Journal(bank).episodes()][-1] == bool(significance)


def test_consecutive_failures_stop_the_stream(create_bank):
    bank, agent = (
        create_bank(),
        doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels), lambda request: 1 / 0),
    )
    failure_count = evolve_batch(agent, bank, "s", 0, make_stream(0, "x" * 5), 0)
    with pytest.raises(InputError, match=r"from task 6: none of 3 episodes.*ZeroDivisionError"):
        evolve_batch(agent, bank, "s", 5, make_stream(0, "x" * 3), 0, failure_count)
    assert (Journal(bank).cursor("s"), bank.revision) == (5, 0)


def test_source_tasks_of_bank_are_not_evaluated(create_bank):
    bank = create_bank()
    source_instance, streamed_instance, new_instance = doubles.make_instances(
        *({"prompt": p, "answer": "x"} for p in ("Disk  is FULL", "net a", "cpu b"))
    )
    assert filter_held_out_instances(bank, [streamed_instance, new_instance], "refuse") == [
        streamed_instance,
        new_instance,
    ]
    evolve_batch(
        doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels)), bank, "s", 0, [streamed_instance], 0.05
    )
    for instance in (source_instance, streamed_instance):
        with pytest.raises(InputError, match=f"1 of the tasks.*{instance.query}"):
            filter_held_out_instances(bank, [new_instance, instance], "refuse")
    assert filter_held_out_instances(bank, [source_instance, streamed_instance, new_instance], "drop") == [new_instance]
    assert filter_held_out_instances(bank, [source_instance], "allow") == [source_instance]


def test_recalled_entries_are_recorded_as_reads(create_bank):
    def recall_then_finish(request):
        if "free space" not in request.messages[1]["content"]:
            return [{"name": "recall", "arguments": {"query": "disk advice"}}]
        return [{"name": "finish", "arguments": {"answer": "yes"}}]

    bank, agent = create_bank(), doubles.create_agent(doubles.ScriptedEvolverPolicy(SPACE.levels), recall_then_finish)
    agent = replace(agent, planner=replace(agent.planner, planner_config=Planner(style="stack")))
    evolve_batch(agent, bank, "s", 0, doubles.make_instances({"prompt": "net down", "answer": "yes"}), 0.05)
    (episode,) = Journal(bank).episodes()
    assert (episode.played.reads, episode.played.score, episode.played.support) == (((DISK_SID, 1),), 1, "")
    assert episode.played.trajectory == "net down\n> yes"
