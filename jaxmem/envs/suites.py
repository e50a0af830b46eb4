"""The registry of built-in environments. A suite reads task rows and creates an environment for each row.

Rows are JSON objects. "prompt" is the task, phrased as a short memory query. Optional keys are "identity" (the
deduplication key, by default the prompt), "answer" (a reference answer) and "kind" (for metric breakdowns).

Every environment takes text actions and has `score()`, which returns at least "success". It has `verdict()` only if the
agent itself is told whether it succeeded, so that online learning cannot access reference answers.
"""

from collections.abc import Sequence
from typing import Protocol

from jaxmem.config import Suite as SuiteSettings
from jaxmem.envs.tasks import TaskRow
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Env


class Suite(Protocol):
    """A built-in set of tasks and their environment."""

    def rows(self, split: str, path: str) -> list[TaskRow]:
        """Load the tasks of one split.

        Args:
            split: "train", "dev", "test" or "stream".
            path: The split's data. If empty, a synthetic suite generates the rows and other suites return none.

        Returns:
            One row per task.

        Raises:
            InputError: If the data at `path` is missing or invalid.
        """

    def env(self, row: TaskRow) -> Env:
        """Create an environment. The rollout loop calls this on the episode's thread.

        Args:
            row: A row returned by `rows`.

        Returns:
            A new environment for that task.
        """


def open_suite(settings: SuiteSettings, tables: Sequence[str], seed: int) -> Suite:
    """Create the built-in suite that `settings.name` selects, importing only its module.

    Args:
        settings: The recipe's `suite` section.
        tables: All data paths of the recipe. "search_qa" indexes their paragraphs if `settings.corpus` is not set.
        seed: The seed of the synthetic suites, "runbooks" and "vault".

    Returns:
        The suite.

    Raises:
        InputError: If `settings.name` is not set, or the suite's package, interpreter or passages are missing.
    """
    match settings.name:
        case "runbooks":
            from jaxmem.envs.runbooks import RunbooksSuite

            return RunbooksSuite(settings, seed)
        case "vault":
            from jaxmem.envs.vault import VaultSuite

            return VaultSuite(settings, seed)
        case "search_qa":
            from jaxmem.envs.search_qa import SearchQASuite

            return SearchQASuite(settings, tables)
        case "choice":
            from jaxmem.envs.multiple_choice import MultipleChoiceSuite

            return MultipleChoiceSuite()
        case "gsm8k":
            from jaxmem.envs.gsm8k import Gsm8kSuite

            return Gsm8kSuite()
        case "alfworld":
            from jaxmem.envs.alfworld import AlfWorldSuite

            return AlfWorldSuite(settings)
        case "webshop":
            from jaxmem.envs.webshop import WebShop

            return WebShop(settings)
    raise InputError("suite.name is not set")
