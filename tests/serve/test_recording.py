"""Write proposers: which entry a recorded episode may revise, and which SID an insert gets."""

import math
import random
import re
from itertools import product
from threading import Lock
from types import SimpleNamespace

import numpy as np
import pytest

from jaxmem import Rollout, ScriptedPolicy
from jaxmem.config import Recipe
from jaxmem.genmem.annotator import LLMAnnotator
from jaxmem.genmem.online_evolution import record_episodes
from jaxmem.genmem.retriever import SupportText
from jaxmem.memory.journal import Played
from jaxmem.serve.write_proposers import EvolverWriteProposer, TeacherWriteProposer, find_nearest_unused_sids
from jaxmem.sid.space import SidSpace
from tests.genmem import doubles as genmem_doubles
from tests.serve.doubles import SPACE, WORDS

DISK, OLD_TEXT = WORDS["disk"], "About the disk."


def create_episode(query, reads=((DISK, 1),)):
    return Played("", 0, query, query, f"{query}\n> rotate", "", reads, None, None)


def create_teacher_proposer(bank, generate_reply, probability=0.9, *, is_indexed=False):
    """Create a proposer whose search always ranks the disk's entry first, with `probability`."""
    logit = math.log(probability / (1 - probability))
    memory = SimpleNamespace(
        bank=bank,
        is_indexed=is_indexed,
        search_entries=lambda queries, *options: [[(bank.get(DISK), math.log(probability))] for _ in queries],
        reranking_model=lambda pairs: [logit],
    )
    policy = ScriptedPolicy(lambda request: generate_reply(request.messages[0]["content"]))
    return TeacherWriteProposer(LLMAnnotator(policy, Rollout()), memory, Lock(), None, Recipe())


@pytest.mark.parametrize(
    ("reply", "operation", "text"),
    [
        ("Operation: revise\nRotate logs.", "revise", "Rotate logs."),
        ("Keep logs small.\nInsert\na limit.", "revise", "Keep logs small.\nInsert\na limit."),
        ("**Operation:** Insert\n\n- Rotate logs.", "insert", "- Rotate logs."),
        ("INSERT: Rotate logs.", "insert", "Rotate logs."),
        ("Operation: insert\nAbout the disk.", "keep", OLD_TEXT),
        ("Operation: keep. The entry is sufficient.", "keep", OLD_TEXT),
        ("It is sufficient.\nOperation: keep", "keep", OLD_TEXT),
        ("Keep.", "keep", OLD_TEXT),
        ("Operation: revise", "none", None),
        ("Operation: delete", "none", None),
        ("Rotate logs.\nOperation: insert", "none", None),
        ("Operation: revise\nI can't help with that.", "none", None),
    ],
)
def test_teacher_chooses_the_operation(bank, reply, operation, text):
    (result,) = record_episodes(
        create_teacher_proposer(bank, lambda prompt: reply), bank, [create_episode("disks full")], 0
    )
    assert (result.operation, result.address and bank.get(result.address).text) == (operation, text)
    assert bank.get(DISK).text == (text if operation == "revise" else OLD_TEXT)


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize(
    ("episode", "probability", "entry_text", "is_revisable"),
    [
        (create_episode("disk full"), 0.6, OLD_TEXT, True),
        (create_episode("disk full"), 0.4, OLD_TEXT, False),
        (create_episode("about the garden"), 0.99, OLD_TEXT, False),
        (create_episode("disk full", reads=()), 0.99, OLD_TEXT, False),
        pytest.param(create_episode("disk full"), 0.99, "disk " * 1000, False, id="longer than a reply"),
    ],
)
def test_teacher_can_revise_only_a_relevant_entry(bank, episode, probability, entry_text, is_revisable, is_indexed):
    bank.put(DISK, entry_text)
    proposer = create_teacher_proposer(
        bank, lambda prompt: "Operation: revise\nNew.", probability, is_indexed=is_indexed
    )
    proposer._assign_sids = lambda texts, *options: [WORDS["queue"]] * len(texts)
    (result,) = record_episodes(proposer, bank, [episode], 0)
    expected = ("revise", "New.") if is_revisable else ("insert", entry_text)
    assert (result.operation, bank.get(DISK).text) == expected


def test_batch_inserts_one_entry_per_task_until_the_space_is_full(bank):
    def generate_reply(prompt):
        return "".join(re.findall("<entry>(.*)</entry>", prompt)) + re.findall(r"<trajectory>(\w+)", prompt)[0]

    bank.put(WORDS["cache"], "")  # A deleted entry's SID is not reused.
    episodes = [create_episode(query) for query in ("tea", "rye", "tea", "oat", "fig", "nut")]
    results = record_episodes(create_teacher_proposer(bank, generate_reply), bank, episodes, 0)
    assert [result.operation for result in results] == ["insert", "insert", "revise", "insert", "insert", "none"]
    assert [entry.text for entry in bank.entries()] == [OLD_TEXT, "teatea", "rye", "oat", "fig"]


def test_insert_chosen_after_a_conflict_in_the_batch_is_committed(bank):
    def generate_reply(prompt):
        return "Revised disk." if OLD_TEXT in prompt else "Operation: insert\nOther."

    episodes = [create_episode("disk full"), create_episode("disk slow")]
    record_episodes(create_teacher_proposer(bank, generate_reply), bank, episodes, 0)
    assert [entry.text for entry in bank.entries()] == ["Revised disk.", "About the cache.", "Other."]


@pytest.mark.parametrize("is_retrieved", [False, True])
def test_trained_evolver_changes_only_an_entry_that_the_retriever_uses(bank, is_retrieved):
    bank.put(sid := genmem_doubles.compute_sid("garden", SPACE.levels), "Old.")
    evolver = genmem_doubles.create_agent(
        genmem_doubles.ScriptedEvolverPolicy(SPACE.levels, lambda trajectory, old_text: f"{old_text}New.")
    ).evolver
    retriever = SimpleNamespace(retrieve_supports=lambda queries, banks: [SupportText("Old.", (sid,) * is_retrieved)])
    (result,) = record_episodes(
        EvolverWriteProposer(evolver, retriever, bank), bank, [create_episode("garden work")], 0
    )
    expected = ("revise", "Old.New.", "Old.New.") if is_retrieved else ("insert", "New.", "Old.")
    assert (result.operation, bank.get(result.address).text, bank.get(sid).text) == expected


@pytest.mark.parametrize("seed", range(5))
def test_nearest_unused_sids_match_exhaustive_search(seed):
    rng, sids = random.Random(seed), list(product(range(3), range(2), range(4)))
    used_indices = sorted(rng.sample(range(24), rng.randrange(10, 24)))
    origins, unused_sids, expected = (
        rng.choices(sids, k=8),
        [sid for index, sid in enumerate(sids) if index not in used_indices],
        [],
    )
    for origin in origins[: len(unused_sids)]:
        expected.append(max(unused_sids, key=lambda sid: sum(sid[:depth] == origin[:depth] for depth in (1, 2))))
        unused_sids.remove(expected[-1])
    assert find_nearest_unused_sids(SidSpace((3, 2, 4)), origins, np.array(used_indices)) == expected
