"""Two synthetic tasks that are small enough to train with GRPO on a CPU.

Each answer depends on the prompt, and the splits use disjoint names, so held-out problems cannot be memorized.
"""

import random
import re
from collections.abc import Sequence
from typing import Any

from jaxmem.envs.tasks import TaskRow
from jaxmem.envs.tools import ToolEnv, ToolError
from jaxmem.rollout.protocols import Request
from jaxmem.types import Message, ToolCall

SPLIT_SIZES = {"train": 4000, "dev": 100, "test": 200}
NAMES_BY_SPLIT = {
    "train": "Adam Alice Amy Anna Ben Carl Chris Dan David Emma Eric Frank Grace Helen Jack James Jane Joe "
    "John Kate Laura Lucy Mark Mary Max Mike Nick Paul Peter Rose Sam Sarah Simon Tom Victor William",
    "dev": "Alan Bob Clara Edward Henry Julia Leo Martin Oliver Ruth Steve Walter",
    "test": "Arthur Brian Diana Emily George Harry Isaac Kevin Lisa Maria Robert Susan",
}
# Tool calls must copy a name exactly. With few training names, a model memorizes them instead of copying.
EXTRA_TRAIN_NAMES = (
    "Aaron Ada Agnes Albert Alex Andrea Angela Barbara Bella Bernard Betty Bruno Carla Carmen Cecil Cora "
    "Daisy Dennis Donna Doris Edith Elena Elias Ellen Erik Ethan Eva Felix Fiona Gabriel Gina Gordon Greta "
    "Hannah Hugo Ida Igor Irene Ivan Jonas Judith Karen Keith Lara Lena Louis Lydia Marco Mila Miriam Nadia "
    "Nina Noah Nora Olga Omar Oscar Otto Pablo Petra Philip Rachel Ralph Rita Roger Rosa Sonia Stella Tara "
    "Theo Tina Ursula Vera Vincent Wanda Yara Zoe"
)
FIELD_VALUES = {
    "city": "Paris London Rome Berlin Tokyo Madrid Vienna Boston Chicago Moscow Sydney Dublin Athens Cairo",
    "job": "nurse teacher pilot lawyer farmer chef doctor driver painter writer judge singer baker dentist",
    "pet": "cat dog rabbit horse parrot turtle goat duck mouse snake frog lizard pig sheep",
    "color": "red blue green yellow purple orange pink brown black white gray silver gold violet",
    "sport": "tennis soccer golf hockey rugby cricket boxing skiing rowing cycling baseball swimming",
}
RELATIONS = ("boss", "friend", "cousin")


def field_rows(split: str) -> list[TaskRow]:
    """Generate problems that list the records of three people and ask for one field of one person.

    Args:
        split: "train", "dev" or "test".

    Returns:
        Rows with the "prompt", the "answer" and all nine field "values".
    """
    rng = random.Random(f"fields {split}")
    rows: list[TaskRow] = []
    for _ in range(SPLIT_SIZES[split]):
        names = rng.sample(NAMES_BY_SPLIT[split].split(), 3)
        columns = {field: rng.sample(FIELD_VALUES[field].split(), 3) for field in rng.sample(list(FIELD_VALUES), 3)}
        records = [
            f"name: {name}; " + "; ".join(f"{field}: {values[index]}" for field, values in columns.items())
            for index, name in enumerate(names)
        ]
        person_index, field = rng.randrange(3), rng.choice(list(columns))
        prompt = "\n".join([*records, f"What is the {field} of {names[person_index]}?"])
        all_values = [value for values in columns.values() for value in values]
        rows.append({"prompt": prompt, "answer": columns[field][person_index], "values": all_values})
    return rows


def field_reward(row: TaskRow, messages: Sequence[Message]) -> dict[str, float]:
    """Score the reply to a `field_rows` problem.

    Args:
        row: A row from `field_rows`.
        messages: The conversation, ending with the reply.

    Returns:
        The reward "correct": 1.0 if the reply contains the answer and none of the other eight values, else 0.0.
    """
    reply_words = set(re.findall(r"\w+", messages[-1]["content"].lower()))
    return {"correct": float([value for value in row["values"] if value.lower() in reply_words] == [row["answer"]])}


def directory_rows(split: str) -> list[TaskRow]:
    """Generate two-hop lookup problems over four people, each of whom is related to the other three.

    Args:
        split: "train", "dev" or "test".

    Returns:
        Rows for `Directory`: the "people", the starting "person" and the relation to follow ("link").
    """
    rng = random.Random(f"directory {split}")
    name_pool = f"{NAMES_BY_SPLIT[split]} {EXTRA_TRAIN_NAMES * (split == 'train')}"
    rows: list[TaskRow] = []
    for _ in range(SPLIT_SIZES[split]):
        names, cities = (rng.sample(words.split(), 4) for words in (name_pool, FIELD_VALUES["city"]))
        people = {}
        for name, city in zip(names, cities, strict=True):
            related_names = rng.sample([other for other in names if other != name], 3)
            people[name] = dict(zip(RELATIONS, related_names, strict=True), city=city)
        rows.append({"people": people, "person": names[0], "link": rng.choice(RELATIONS)})
    return rows


class Directory(ToolEnv):
    """A tool environment that needs two `find` calls: one for the related person, and one for that person's city.

    Args:
        row: A row from `directory_rows`.
    """

    def __init__(self, row: TaskRow) -> None:
        question = f"Where does the {row['link']} of {row['person']} live?"
        super().__init__([Message(role="user", content=question)], [self.find], read_only=[self.find])
        self._people, self._queried_names = row["people"], set[str]()
        self._required_names = (row["person"], self._people[row["person"]][row["link"]])

    def find(self, name: str) -> str:
        """Look up a person."""
        if name not in self._people:
            raise ToolError("nobody has that name.")
        self._queried_names.add(name)
        return ", ".join(f"{key}: {value}" for key, value in self._people[name].items())

    def score(self) -> dict[str, float]:
        """Return the reward "correct": 1.0 if the answer is the expected city and both people were looked up."""
        is_correct = (self.answer or "").strip() == self._people[self._required_names[1]]["city"]
        return {"correct": float(is_correct and self._queried_names.issuperset(self._required_names))}


def guessing_teacher(request: Request) -> str | list[ToolCall]:
    """Demonstrate the call and answer format for `Directory`, following a random relation (accuracy 1/3).

    Args:
        request: The conversation so far and the random seed.

    Returns:
        A `find` call, or the final answer.
    """
    # Use only the first line of each message, because Memex appends status lines.
    question, *results = (m["content"].partition("\n")[0] for m in request.messages if m["role"] in ("user", "tool"))
    if not results:
        return [ToolCall(name="find", arguments={"name": question.split()[-2]})]
    last_record: dict[str, Any] = dict(pair.split(": ") for pair in results[-1].split(", "))
    if len(results) == 1:
        return [ToolCall(name="find", arguments={"name": last_record[random.Random(request.seed).choice(RELATIONS)]})]
    return last_record["city"]
