"""WebShop (Yao et al. 2022), run from its own checkout under a separate Python interpreter."""

from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict

from jaxmem.config import Suite
from jaxmem.envs.actions import make_initial_observation, make_text_observation, parse_bracket_action
from jaxmem.envs.tasks import TaskRow
from jaxmem.envs.worker_pool import WorkerPool, WorkerSession
from jaxmem.errors import InputError
from jaxmem.rollout.protocols import Observation, Reply
from jaxmem.text.tables import read_table

DEFAULT_MAX_STEPS = 15
SYSTEM_PROMPT = (
    "You buy the product that a customer describes in an online shop. Each turn, reply with one of the "
    "listed actions and nothing else: search[words] or click[label]. Click a product's options before "
    "click[buy now], which ends the visit."
)


class GoalRow(TypedDict):
    goal: int
    instruction: str


class WebShop:
    """The WebShop suite. Tasks are read from a table, so listing them does not load the product catalog.

    Args:
        settings: The recipe's `suite` section. `settings.folder` is the WebShop checkout, and `settings.python` is
            the interpreter that runs it.

    Raises:
        InputError: If `settings.folder` is not a WebShop checkout or `settings.python` is not an executable.
    """

    def __init__(self, settings: Suite) -> None:
        directory = Path(settings.folder).absolute()
        if not (directory / "web_agent_site").is_dir():
            raise InputError(f"suite.folder must be a checkout of WebShop; {directory} has no web_agent_site")
        self._max_steps = settings.max_steps or DEFAULT_MAX_STEPS
        # Default to one worker, because each loads the entire catalog.
        self._pool = WorkerPool(settings, 1, directory=str(directory), product_count=settings.products)

    def goals(self) -> list[GoalRow]:
        """List the catalog's goals. This starts a worker and loads the catalog.

        Returns:
            One {"goal": index, "instruction": text} row per goal, in the format that `rows` reads.
        """
        with closing(self._pool.open_session()) as session:
            instructions = session.call_engine("list_goals")
        return [{"goal": goal, "instruction": text} for goal, text in enumerate(instructions)]

    def rows(self, split: str, path: str) -> list[TaskRow]:
        """Read the tasks from `path`, a table with the columns `goal` and `instruction`. `split` is unused."""
        rows: list[TaskRow] = []
        for location, (goal, instruction) in read_table(path, ("goal", "instruction")) if path else []:
            if not goal.strip().isdecimal():
                raise InputError(f"{path}, {location}: 'goal' must be a non-negative integer, not {goal!r}")
            rows.append({"prompt": instruction.strip(), "identity": str(int(goal)), "goal": int(goal)})
        return rows

    def env(self, row: TaskRow) -> "WebShopEnv":
        """Create an environment for `row`, one of the results of `rows`."""
        return WebShopEnv(self._pool.open_session(), row, self._max_steps)


class WebShopEnv:
    def __init__(self, session: WorkerSession, row: TaskRow, max_steps: int) -> None:
        self._session, self._row, self._remaining_steps, self._reward = session, row, max_steps, 0.0

    def reset(self) -> Observation:
        page = self._session.call_engine("reset", self._row["goal"])
        if self._row["prompt"] not in page["instruction"]:
            raise InputError(
                f"WebShop's goal {self._row['goal']} is {page['instruction']!r}, but the table has "
                f"{self._row['prompt']!r}; regenerate the table for this catalog and suite.products"
            )
        return make_initial_observation(SYSTEM_PROMPT, _format_page(page))

    def step(self, reply: Reply) -> Observation:
        verb, argument = parse_bracket_action(reply.spoken, ("search", "click"))
        page = self._session.call_engine("step", f"{verb}[{' '.join(argument.split())}]" if verb else "")
        self._remaining_steps -= 1
        if page["done"]:
            self._reward = page["reward"]
            # Hide WebShop's final page: it shows the target product, which is a reference answer.
            return make_text_observation("The order is placed.", done=True)
        text = _format_page(page) if self._remaining_steps else "You are out of steps, and have bought nothing."
        return make_text_observation(text, done=not self._remaining_steps, changed=page["changed"])

    def score(self) -> dict[str, float]:
        return {"success": float(self._reward == 1), "score": self._reward}

    def close(self) -> None:
        self._session.close()


def _format_page(page: dict[str, Any]) -> str:
    # The search button is listed as clickable, but clicking it does nothing.
    clicks = [f"click[{label}]" for label in page["clickables"] if label != "search"]
    return f"{page['text']}\nActions: {', '.join(['search[words]'] * page['has_search_bar'] + clicks)}"
