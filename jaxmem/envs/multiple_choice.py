"""Multiple-choice questions, in GPQA's format (Rein et al. 2023) or with question, choices and answer columns."""

import hashlib
from string import ascii_uppercase as LETTERS

from jaxmem.envs.actions import make_initial_observation, parse_bracket_action
from jaxmem.envs.answers import extract_option_index
from jaxmem.envs.questions import QuestionRecord, get_kind_field, get_text_field, get_text_list, read_questions
from jaxmem.envs.tasks import TaskRow
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Observation, Reply

SYSTEM_PROMPT = 'Choose the one best option. End with a line "Answer: " and its letter.'
GPQA_OPTION_COLUMNS = ("correct_answer", "incorrect_answer_1", "incorrect_answer_2", "incorrect_answer_3")


class MultipleChoiceSuite:
    def rows(self, split: str, path: str) -> list[TaskRow]:
        return read_questions(path, _parse_row)

    def env(self, row: TaskRow) -> "MultipleChoiceEnv":
        return MultipleChoiceEnv(row)


def _parse_row(record: QuestionRecord) -> TaskRow:
    question = get_text_field(record, "question")
    is_gpqa = record.keys() & GPQA_OPTION_COLUMNS
    options, answer = _parse_gpqa_options(record, question) if is_gpqa else _parse_choices(record)
    # Include the options, because many questions are just "Which of these is true?".
    identity = "\n".join([question, *sorted(options)])
    row = {"prompt": question, "identity": identity, "answer": answer, "options": options}
    return row | get_kind_field(record, "high_level_domain", "subject", "source")


def _parse_gpqa_options(record: QuestionRecord, question: str) -> tuple[list[str], str]:
    """Return the options and the correct one. GPQA lists that first, so the options are reordered by hash."""
    options = [get_text_field(record, key) for key in GPQA_OPTION_COLUMNS]
    shuffled_options = sorted(options, key=lambda option: hashlib.sha256(ascii((question, option)).encode()).digest())
    return shuffled_options, options[0]


def _parse_choices(record: QuestionRecord) -> tuple[list[str], str]:
    """Return the options and the correct one. "answer" is a zero-based index, a letter or the option's text."""
    options, answer = get_text_list(record, "choices"), get_text_field(record, "answer")
    if not 2 <= len(options) <= len(LETTERS):
        raise InputError(f"'choices' must list 2 to {len(LETTERS)} options, got {len(options)}")
    by_index = {str(index): option for index, option in enumerate(options)}
    by_text = {option: option for option in options} | dict(zip(LETTERS, options, strict=False))
    # If the options are numbers, the type disambiguates: 1 is an index, and "1" is an option's text.
    option_by_answer = by_index if isinstance(record["answer"], int) else by_index | by_text
    if isinstance(record["choices"], str) and answer in by_index and by_index[answer] != option_by_answer[answer]:
        raise InputError(f"'answer' {answer!r} could be an index or an option, as CSV has no types; use a letter")
    if answer not in option_by_answer:
        raise InputError(f"'answer' must be an index from 0, a letter or one of 'choices', not {answer!r}")
    return options, option_by_answer[answer]


class MultipleChoiceEnv:
    def __init__(self, row: TaskRow) -> None:
        self._row, self._reply = row, ""

    def reset(self) -> Observation:
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, self._row["options"], strict=False)]
        return make_initial_observation(SYSTEM_PROMPT, "\n".join([self._row["prompt"], "", *lines]))

    def step(self, reply: Reply) -> Observation:
        _, self._reply = parse_bracket_action(reply.spoken, ("finish",))
        return Observation(done=True)

    def score(self) -> dict[str, float]:
        options = self._row["options"]
        option_index = extract_option_index(self._reply, options)
        # Compare by text, because a question may list the same option twice.
        return {"success": float(option_index is not None and options[option_index] == self._row["answer"])}
