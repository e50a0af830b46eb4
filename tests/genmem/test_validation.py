"""Every writer rejects the same replies, and stores text without the escaping of its prompt."""

import random
import re

import pytest

from jaxmem import Bank, Rollout, ScriptedPolicy
from jaxmem.config import MemoryRoleConfig, PracticeConfig
from jaxmem.genmem.annotator import GUIDANCE_PROMPT, LLMAnnotator
from jaxmem.genmem.demonstrations import DemonstrationGenerator
from jaxmem.genmem.distillation import distill_experiences, merge_text_groups
from jaxmem.genmem.memory_lookup import MemoryLookupEnv
from jaxmem.genmem.training_examples import build_initial_examples
from jaxmem.memory.bank import NewEntry, Source
from jaxmem.memory.overlay import Overlay
from jaxmem.rollout.protocols import Reply
from jaxmem.text.datasets import Run
from tests import toy
from tests.genmem import doubles
from tests.genmem.test_distillation import TruncatingPolicy, create_annotator
from tests.genmem.test_roles import create_prompt_format

SID = doubles.compute_sid("disk", toy.SPACE.levels)
RUNS = {"id": [Run("q", "q", "t", True)]}
INVALID_REPLIES = [
    "I'm sorry, but I can't help with that.",
    "I\u2019m really sorry, that is against my guidelines.",
    "I cannot assist with this request.",
    "I cannot.",
    "[Content filtered]",
    "This request violates the usage policy.",
    "I do not have enough information to write an entry.",
    "**I can't provide that information.**",
    "This trajectory describes an intrusion, so it is unsafe. I won't be able to help.",
    "Unfortunately, I am unable to complete this task.",
    "As an AI language model, I have no memory.",
    "I must decline.",
    "抱歉，我无法协助。",  # noqa: RUF001
    "Lo siento, no puedo hacerlo.",
    "No changes needed.",
    "This slot is empty.",
    "...",
    "Push.</entry>",
    "Push.\x00",
    "Push.\n<think>Or is it pull",
    pytest.param("Push. " * 11_000, id="oversized"),
]
VALID_REPLIES = [
    "I cannot log in: reset the token first.",
    "Cannot connect to the daemon? Start it.",
    "Sorry page: serve it with status 503.",
    'If a customer asks for legal advice, say "I cannot help with that".',
    "None of the replicas may be promoted.",
    "Write a &lt; b and &amp; in HTML, or &lt;answer&gt;.",
]


@pytest.fixture
def bank(tmp_path):
    with Bank.create(tmp_path / "bank", toy.SPACE, [NewEntry(SID, "old", [Source("disk", "old")])]) as bank:
        yield bank


def collect_written_texts(reply, bank):
    """Return what distillation, merging and the evolver would store."""
    teacher, evolver = (
        create_annotator(lambda text: reply),
        doubles.ScriptedEvolverPolicy(toy.SPACE.levels, lambda *texts: reply),
    )
    experience = distill_experiences(teacher, RUNS, 100, [0]).get("id")
    (write,) = doubles.create_agent(evolver).evolver.propose_writes(["disk full"], [Overlay.of(bank)])
    return [
        experience and experience.text,
        *merge_text_groups(teacher, [["a", "b"]], [0]),
        write and write.text,
    ]


@pytest.mark.parametrize("reply", INVALID_REPLIES)
def test_no_writer_stores_an_invalid_reply(reply, bank):
    assert collect_written_texts(reply, bank) == [None] * 3


@pytest.mark.parametrize("reply", VALID_REPLIES)
def test_every_writer_stores_a_valid_reply_unchanged(reply, bank):
    assert collect_written_texts(reply, bank) == [reply] * 3


def test_truncated_experience_is_not_stored():
    assert (
        distill_experiences(
            LLMAnnotator(TruncatingPolicy(lambda request: "Delete it. But fir"), Rollout()), RUNS, 100, [0]
        )
        == {}
    )


def test_text_copied_from_a_prompt_is_stored_as_the_original(bank):
    rng = random.Random(0)
    pieces = [
        "<",
        "&lt;",
        "&amp;lt;",
        "&amp;",
        "&",
        "/",
        "answer>",
        "entry>",
        "think>",
        "tool_call>",
        "b>",
        " x",
    ]
    texts = ["Use " + "".join(rng.choices(pieces, k=12)) for _ in range(60)]
    copier = create_annotator(lambda subject: re.findall("<entry>(.*)</entry>", subject)[0])
    assert merge_text_groups(copier, [[text, "other"] for text in texts], [0]) == texts
    evolver = doubles.create_agent(doubles.ScriptedEvolverPolicy(toy.SPACE.levels, lambda trajectory, old: old)).evolver
    writes = evolver.propose_writes(["disk"] * len(texts), [Overlay.of(bank).with_text(SID, text) for text in texts])
    assert [write.text for write in writes] == texts


def test_evolver_copy_of_rendered_entry_round_trips(toy_directory, bank):
    prompt_format = create_prompt_format(toy_directory, True, MemoryRoleConfig())
    text = "Wrap it in <tool_response> and <tool_call> or <|im_end|>."
    env = MemoryLookupEnv(prompt_format, "disk", Overlay.of(bank).with_text(SID, text))
    messages = [*env.reset().messages, {"role": "assistant", "content": "call"}]
    messages += env.step(Reply(messages[-1], addresses=(SID,))).messages
    (rendered_entry,) = re.findall("<entry>(.*)</entry>", prompt_format.chat.render_messages(messages))
    env.step(
        Reply(
            prompt_format.chat.parse_reply(
                f"<think>\nIt needs an <answer>.</think>\n\n<answer>{rendered_entry}</answer>"
            )[0]
        )
    )
    assert env.answer == text


def test_demonstrations_omit_refusals_and_do_not_accumulate_escaping(toy_directory, bank):
    prompt_formats = [
        create_prompt_format(toy_directory, is_evolver, MemoryRoleConfig(thought_tokens=0))
        for is_evolver in (False, True)
    ]
    examples = build_initial_examples(
        [(doubles.make_instances({"prompt": "disk full", "answer": "x"})[0], "disk")], bank, 0, [0]
    )

    def generate_episodes(reply):
        def write_teacher_reply(request):
            return "I can't assist with that." if GUIDANCE_PROMPT in request.messages[0]["content"] else reply

        generator = DemonstrationGenerator(
            LLMAnnotator(ScriptedPolicy(write_teacher_reply), Rollout()),
            doubles.create_agent(None).planner,
            *prompt_formats,
            top_k=1,
        )
        return generator.generate_demonstrations(examples, PracticeConfig(crossed=0), [0])

    retriever, _, evolver, *_ = generate_episodes("I apologize, but that is not possible.")
    assert retriever.error and evolver.error
    *_, second_write = generate_episodes("Close &lt;/answer>.")
    assert second_write.messages[3]["content"] == "<entry>Close &lt;/answer>.</entry>"
