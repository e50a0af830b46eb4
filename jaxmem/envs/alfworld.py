"""ALFWorld household tasks (Shridhar et al. 2021), run by the `alfworld` package in worker processes."""

import hashlib
import json
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from jaxmem.config import Suite
from jaxmem.config.extras import get_install_command
from jaxmem.envs.actions import make_initial_observation, make_text_observation
from jaxmem.envs.tasks import TaskRow
from jaxmem.envs.worker_pool import WorkerPool, WorkerSession
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Observation, Reply

DEFAULT_MAX_STEPS = 50
GAME_FILENAME = "game.tw-pddl"
SYSTEM_PROMPT = (
    "You do a household task in a text game. Each turn, reply with one of the listed commands and nothing "
    "else. You can carry one thing at a time, and must go to a place before you use what is there."
)
HARDENED_SYSTEM_PROMPT = """You do a household task in a text game. Each turn, reply with one command and no more:
look
go to PLACE
open PLACE
close PLACE
take THING from PLACE
put THING in/on PLACE
clean THING with PLACE (a sink basin)
heat THING with PLACE (a microwave)
cool THING with PLACE (a fridge)
slice THING with THING (a knife that you hold)
use THING (a lamp)
examine PLACE
examine THING (one that you hold)
inventory
PLACE and THING are long ids, which you must copy exactly. Start with look, which lists the places but works \
only once. You can carry one thing at a time, and must go to a place before you use what is there. A command \
that is not possible gets the answer "Nothing happens". So does going to a place that is already within \
reach: examine it instead."""
LOOK_LIMIT_MESSAGE = "You have had your one look."

_TASK_PREFIX = "Your task is to: "
_GOAL_PATTERN = re.compile(rf'{_TASK_PREFIX}([^"]+)"')
_BANNER_PATTERN = re.compile(r"-= .* =-")
_OBJECT_NAME = r"(.+ \d+|\w+_bar_\w+)"  # A short name such as "book 1", or a long object id.
_PUT_COMMAND_PATTERN = re.compile(rf"(?:put|move) {_OBJECT_NAME} (?:in/on|in|on|into|onto|to) {_OBJECT_NAME}")


class AlfWorldSuite:
    """The ALFWorld suite. Rows identify games by content digest, so `env` accepts only rows from this instance."""

    def __init__(self, settings: Suite) -> None:
        if not settings.python and find_spec("alfworld") is None:
            raise InputError(f'suite.name = "alfworld" needs the alfworld package: {get_install_command("alfworld")}')
        self._max_steps = settings.max_steps or DEFAULT_MAX_STEPS
        self._hardened = settings.hardened
        self._pool = WorkerPool(settings, os.cpu_count() or 1, long_ids=settings.hardened)
        self._file_by_digest: dict[str, Path] = {}

    def rows(self, split: str, path: str) -> list[TaskRow]:
        if not path:
            return []
        rows: list[TaskRow] = []
        games = _find_game_files(Path(path)) if Path(path).is_dir() else self._extract_game_files(Path(path))
        for name, file in games:
            content = file.read_bytes()
            goal, is_solvable = _parse_game(content, Path(path) / name)
            if is_solvable:
                digest = hashlib.sha256(content).hexdigest()[:16]
                self._file_by_digest[digest] = file
                directory_names = PurePath(Path(path).absolute(), name).parts[-3:-1]
                kind = directory_names[0].split("-")[0]
                rows.append({"prompt": goal, "identity": "/".join(directory_names), "kind": kind, "game": digest})
        if not rows:
            raise InputError(f"{path} contains no solvable {GAME_FILENAME}")
        return sorted(rows, key=lambda row: row["identity"])

    def env(self, row: TaskRow) -> "AlfWorldEnv":
        file = self._file_by_digest[row["game"]]
        if self._hardened:
            return HardenedAlfWorldEnv(self._pool.open_session(), file, self._max_steps, row["prompt"])
        return AlfWorldEnv(self._pool.open_session(), file, self._max_steps)

    def _extract_game_files(self, archive: Path) -> Iterator[tuple[PurePath, Path]]:
        """Extract the games to temporary files and yield (member name, file). Member names are never used as paths."""
        directory = Path(tempfile.mkdtemp(prefix="jaxmem-alfworld-"))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        try:
            with tarfile.open(archive) as members:
                for index, member in enumerate(members):
                    name, extracted_file = PurePath(member.name), directory / f"{index}.tw-pddl"
                    if member.isfile() and name.name == GAME_FILENAME and (game := members.extractfile(member)):
                        extracted_file.write_bytes(game.read())
                        yield name, extracted_file
        except FileNotFoundError:
            raise InputError(f"{archive} does not exist") from None
        except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{archive} is neither a directory of games nor a complete tar archive") from error


def _find_game_files(directory: Path) -> Iterator[tuple[PurePath, Path]]:
    return ((file.relative_to(directory), file.absolute()) for file in directory.rglob(GAME_FILENAME))


def _parse_game(content: bytes, location: Path) -> tuple[str, bool]:
    """Return the game's goal and whether ALFWorld marks it as solvable."""
    try:
        game = json.loads(content)
        return _GOAL_PATTERN.findall(game["grammar"])[0], game.get("solvable", True)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{location} is not an ALFWorld game: expected JSON with a task in 'grammar'") from error


class AlfWorldEnv:
    def __init__(self, session: WorkerSession, file: Path, max_steps: int) -> None:
        self._session, self._file, self._remaining_steps = session, file, max_steps
        self._state: dict[str, Any] = {"won": False}

    def reset(self) -> Observation:
        self._state = self._session.call_engine("reset", str(self._file))
        return self._make_first_observation()

    def step(self, reply: Reply) -> Observation:
        text, changed = self._execute_command(self._normalize_command(reply.spoken))
        self._remaining_steps -= 1
        if self._state["won"]:
            return make_text_observation(f"{text}\nThe task is complete.", done=True, changed=changed)
        if not self._remaining_steps:
            return make_text_observation(f"{text}\nYou are out of steps.", done=True, changed=changed)
        return make_text_observation(self._append_command_list(text), done=False, changed=changed)

    def plan(self) -> list[str]:
        """Return ALFWorld's `policy_commands` from the current state, for teachers and tests. Uses no step."""
        return self._session.call_engine("compute_plan")

    def verdict(self) -> bool:
        """Return whether the game has reported success."""
        return self._state["won"]

    def score(self) -> dict[str, float]:
        return {"success": float(self._state["won"])}

    def close(self) -> None:
        self._session.close()

    def _make_first_observation(self) -> Observation:
        text = _BANNER_PATTERN.sub("", self._state["text"]).strip()
        return make_initial_observation(SYSTEM_PROMPT, self._append_command_list(text))

    def _execute_command(self, command: str) -> tuple[str, bool]:
        """Execute `command`. Return the game's feedback and whether its state changed."""
        self._state = self._session.call_engine("step", command)
        return self._state["text"].strip(), self._state["changed"]

    def _append_command_list(self, text: str) -> str:
        return f"{text}\nCommands: {', '.join(self._state['commands'])}"

    def _normalize_command(self, reply: str) -> str:
        command = " ".join(reply.strip().partition("\n")[0].lower().split()).strip(" >.`'\"")
        # ALFWorld releases differ in the syntax of this command, as do memories collected from them.
        if match := _PUT_COMMAND_PATTERN.fullmatch(command):
            move_command, put_command = f"move {match[1]} to {match[2]}", f"put {match[1]} in/on {match[2]}"
            return move_command if move_command in self._state["commands"] else put_command
        return command


class HardenedAlfWorldEnv(AlfWorldEnv):
    """ALFWorld with long object ids, no command list and a single `look` (the Memex setting).

    The hidden text is in no observation, so no wrapper can recover it.
    """

    def __init__(self, session: WorkerSession, file: Path, max_steps: int, goal: str) -> None:
        super().__init__(session, file, max_steps)
        self._goal, self._room_description, self._has_looked = goal, "", False

    def _make_first_observation(self) -> Observation:
        self._room_description = _BANNER_PATTERN.sub("", self._state["text"]).partition(_TASK_PREFIX)[0].strip()
        # Build the prompt from the goal: stripping the room from the game's text could fail silently and leak it.
        return make_initial_observation(HARDENED_SYSTEM_PROMPT, f"{_TASK_PREFIX}{self._goal}")

    def _execute_command(self, command: str) -> tuple[str, bool]:
        # `_normalize_command` has already normalized case and punctuation, and the game has no synonym.
        if command != "look":
            return super()._execute_command(command)
        # The game's `look` omits the receptacle ids, which are needed to win, so show the initial description.
        text = LOOK_LIMIT_MESSAGE if self._has_looked else self._room_description
        self._has_looked = True
        return text, False

    def _append_command_list(self, text: str) -> str:
        return text
