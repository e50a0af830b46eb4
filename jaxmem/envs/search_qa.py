"""Question answering with passage search: HotpotQA, 2Wiki, MuSiQue, NQ, TriviaQA and Bamboogle."""

from collections.abc import Sequence

from jaxmem.config import Suite
from jaxmem.envs.actions import make_initial_observation, make_text_observation, parse_bracket_action
from jaxmem.envs.answers import compute_exact_match, compute_token_f1
from jaxmem.envs.passages import PassageIndex, extract_context_passages, read_passage_corpus
from jaxmem.envs.questions import (
    QuestionRecord,
    get_kind_field,
    get_text_field,
    get_text_list,
    normalize_record_keys,
    read_questions,
)
from jaxmem.envs.tasks import TaskRow
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.text.tables import parse_list_cell

DEFAULT_MAX_STEPS = 7
SYSTEM_PROMPT = (
    "Answer the question. Each turn, reply with one action:\n"
    "search[words] shows the passages that best match the words.\n"
    "finish[answer] gives your answer, in as few words as possible."
)


class SearchQASuite:
    def __init__(self, settings: Suite, tables: Sequence[str]) -> None:
        self._max_steps, self._top_k = settings.max_steps or DEFAULT_MAX_STEPS, settings.passages
        if settings.corpus:
            self._index = PassageIndex(read_passage_corpus(settings.corpus))
        else:
            contexts = [context for table in set(tables) for context in read_questions(table, extract_context_passages)]
            self._index = PassageIndex(passage for context in contexts for passage in context)
        if not self._index.passages:
            raise InputError(
                f"there is nothing to search: found no context paragraphs in {', '.join(tables) or 'the data'}; "
                "set suite.corpus to a table of passages"
            )

    def rows(self, split: str, path: str) -> list[TaskRow]:
        return read_questions(path, _parse_row)

    def env(self, row: TaskRow) -> "SearchQAEnv":
        return SearchQAEnv(row, self._index, self._top_k, self._max_steps)


def _parse_row(record: QuestionRecord) -> TaskRow:
    question, answers = get_text_field(record, "question"), _parse_answers(record)
    return {"prompt": question, "answer": answers[0], "answers": answers} | get_kind_field(record, "source")


def _parse_answers(record: QuestionRecord) -> list[str]:
    """Return the main answer, followed by its aliases."""
    match parse_list_cell(record.get("answer")):
        case dict(answer):  # TriviaQA
            answer = dict(normalize_record_keys(answer))
            answers = [get_text_field(answer, "value"), *get_text_list(answer, "aliases")]
        case [] | [str(), *_] | None:  # NQ-open
            answers = get_text_list(record, "answer")
        case list() if isinstance(record["answer"], list):
            answers = get_text_list(record, "answer")
        case _:
            answers = [get_text_field(record, "answer")]
    for key in ("answers", "golden_answers", "answer_aliases"):
        answers += get_text_list(record, key)
    if not any(answers):
        raise InputError("there is no 'answer', 'answers' or 'golden_answers'")
    return list(dict.fromkeys(filter(None, answers)))


class SearchQAEnv:
    def __init__(self, row: TaskRow, index: PassageIndex, top_k: int, max_steps: int) -> None:
        self._row, self._index, self._top_k, self._remaining_steps = row, index, top_k, max_steps
        self._answer = ""

    def reset(self) -> Observation:
        return make_initial_observation(SYSTEM_PROMPT, self._row["prompt"])

    def step(self, reply: Reply) -> Observation:
        verb, argument = parse_bracket_action(reply.spoken, ("search", "finish"))
        self._remaining_steps -= 1
        if verb != "search":
            self._answer = argument
            return Observation(done=True)
        if not self._remaining_steps:
            return make_text_observation("You are out of steps.", done=True, changed=False)
        passages = self._index.search_passages(argument, self._top_k)
        lines = [f"[{rank}] {passage}" for rank, passage in enumerate(passages, 1)] or ["Nothing matches."]
        if self._remaining_steps == 1:
            lines.append("That was your last search. Now reply with finish[answer].")
        return make_text_observation("\n".join(lines), done=False, changed=False)

    def score(self) -> dict[str, float]:
        answers = self._row["answers"]
        return {"success": compute_exact_match(self._answer, answers), "f1": compute_token_f1(self._answer, answers)}
