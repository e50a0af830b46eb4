"""Math word problems with a numeric answer (GSM8K, Cobbe et al. 2021)."""

import re
from decimal import Decimal

from jaxmem.envs.actions import make_initial_observation
from jaxmem.envs.answers import extract_final_number
from jaxmem.envs.questions import QuestionRecord, get_text_field, read_questions
from jaxmem.envs.tasks import TaskRow
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Observation, Reply

SYSTEM_PROMPT = 'Work the problem out step by step. End with a line "Answer: " and the number alone.'


class Gsm8kSuite:
    def rows(self, split: str, path: str) -> list[TaskRow]:
        return read_questions(path, _parse_row)

    def env(self, row: TaskRow) -> "Gsm8kEnv":
        return Gsm8kEnv(row)


def _parse_row(record: QuestionRecord) -> TaskRow:
    question, answer = get_text_field(record, "question"), get_text_field(record, "answer")
    # Reject "2,5" and "1 000", which would be parsed as their last group of digits.
    final_answer = answer.rpartition("####")[2]
    if len(re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", final_answer)) > 1:
        raise InputError(
            f"'answer' contains several numbers: {final_answer[-80:]!r}; write one, as in 1000.5, or put it after ####"
        )
    if (number := extract_final_number(answer)) is None:
        raise InputError(f"'answer' contains no number: {answer[-80:]!r}")
    return {"prompt": question, "answer": f"{number:f}"}


class Gsm8kEnv:
    def __init__(self, row: TaskRow) -> None:
        self._row, self._reply = row, ""

    def reset(self) -> Observation:
        return make_initial_observation(SYSTEM_PROMPT, self._row["prompt"])

    def step(self, reply: Reply) -> Observation:
        self._reply = reply.spoken
        return Observation(done=True)

    def score(self) -> dict[str, float]:
        return {"success": float(extract_final_number(self._reply) == Decimal(self._row["answer"]))}
