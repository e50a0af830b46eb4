"""A run's logs: events.jsonl, TensorBoard scalars and sample episodes."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxmem.runs.episode_text import render_episodes
from jaxmem.types import Episode
from jaxmem.utils.atomic_io import remove_path, write_text_atomically

MAX_SAVED_EPISODES = 16


class RunLogger:
    def __init__(self, run_path: Path) -> None:
        self.events_path = run_path / "events.jsonl"
        self.episodes_directory = run_path / "episodes"
        self._tensorboard_directory = run_path / "tensorboard"
        self.paths = self.events_path, self.episodes_directory  # The paths that a report reads.

    def write_event(self, stage: str, **fields: Any) -> None:
        # JSON has no NaN or infinity, so they become null.
        fields = json.loads(json.dumps(fields), parse_constant=lambda _: None)
        with self.events_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"time": round(time.time(), 3), "stage": stage, **fields}) + "\n")

    @contextmanager
    def open_scalar_writer(self, stage: str) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
        """Yield a function `(step, metrics)` that writes to the event log and to TensorBoard."""
        from tensorboardX import SummaryWriter

        with SummaryWriter(str(self._tensorboard_directory / stage), flush_secs=10) as writer:

            def add_scalars(step: int, metrics: Mapping[str, float | None], wall_time: float | None = None) -> None:
                for name, value in metrics.items():
                    if value is not None:
                        writer.add_scalar(name, value, step, wall_time)

            def write_metrics(step: int, metrics: Mapping[str, float]) -> None:
                self.write_event(stage, step=step, **metrics)
                add_scalars(step, metrics)

            # TensorBoard's files are rebuilt from the event log, so an interrupted run has no gap in its curves.
            for event in self.read_events():
                if event.pop("stage") == stage and "step" in event:
                    add_scalars(event.pop("step"), event, event.pop("time"))
            yield write_metrics

    def save_episodes(self, stage: str, name: str, episodes: Sequence[Episode]) -> None:
        """Save the first MAX_SAVED_EPISODES episodes, and up to as many failed ones from the remainder."""
        failed_episodes = [episode for episode in episodes[MAX_SAVED_EPISODES:] if episode.error]
        saved_episodes = [*episodes[:MAX_SAVED_EPISODES], *failed_episodes[:MAX_SAVED_EPISODES]]
        write_text_atomically(self.episodes_directory / stage / f"{name}.txt", render_episodes(saved_episodes))

    def read_sample_episodes(self) -> dict[str, str]:
        """Return the saved transcripts by title: each stage's last training step, and all files with other names."""
        last_step_paths = {path.parent: path for path in sorted(self.episodes_directory.glob("*/[0-9]*.txt"))}
        paths = sorted([*last_step_paths.values(), *self.episodes_directory.glob("*/[!0-9]*.txt")])
        return {
            f"{path.parent.name}, {re.sub('^0+', 'step ', path.stem)}": path.read_text("utf-8", "replace")
            for path in paths
        }

    def read_events(self) -> list[dict[str, Any]]:
        events = []
        for line in self.events_path.read_bytes().splitlines() if self.events_path.exists() else []:
            with suppress(ValueError):  # A killed process may have truncated the last line.
                events.append(json.loads(line))
        return [event for event in events if isinstance(event, dict) and {"time", "stage"} <= event.keys()]

    def discard_after_step(self, stage: str, step: int = 0) -> None:
        """Delete the stage's events and sample episodes after `step`, because those steps will run again."""
        events = [e for e in self.read_events() if e["stage"] != stage or e.get("step", step + 1) <= step]
        write_text_atomically(self.events_path, "".join(json.dumps(event) + "\n" for event in events))
        remove_path(self._tensorboard_directory / stage)
        for path in (self.episodes_directory / stage).glob("*.txt"):
            if not (path.stem.isdigit() and int(path.stem) <= step):
                remove_path(path)
