"""The interface between the stage runner and a recipe kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxmem.config import Recipe
from jaxmem.memory.bank import Bank
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.runs.context import RunContext
from jaxmem.runs.directory import RunDirectory
from jaxmem.runs.manifest import StageInputs, StageResults
from jaxmem.runs.report_sections import ReportSections

PathsFn = Callable[[RunDirectory], list[Path]]
RunMetrics = dict[str, Any]  # The content of metrics.json: "data", then the results of each stage by its name.
RunRecipeFn = Callable[[Recipe, str], RunMetrics]  # Runs a recipe in the run directory with the given URI.


@dataclass(frozen=True)
class Stage[ContextT: RunContext]:
    """One step of a workflow: its function, the settings that it depends on, and the files that it writes."""

    run_fn: Callable[[ContextT], StageResults]
    # The recipe keys or sections that determine the result, in addition to those of all earlier stages.
    recipe_keys: tuple[str, ...]
    outputs: PathsFn = lambda run_directory: []
    # Files that are deleted when the stage finishes.
    temporary_outputs: PathsFn = lambda run_directory: []
    # An interrupted stage continues from its partial outputs.
    is_resumable: bool = False
    # Users need the outputs, so missing ones are rebuilt even if no later stage is pending.
    is_final_output: bool = False
    # Changed inputs rerun the stage without `--redo`. Its old outputs stay usable until they are replaced.
    reruns_automatically: bool = False
    # The stage adds to a finished run. A change of its inputs reruns it and the later stages without `--redo`.
    is_incremental: bool = False
    # The stage reruns after any earlier stage has run, and if the bank differs from the `BankIdentity` in its results.
    tracks_run_state: bool = False
    # The stage recreates the bank, so it may rerun only if all writes to the bank are its own.
    overwrites_bank: bool = False
    # Counts those writes, given the stage's results, which are None while it is unfinished.
    count_bank_writes: Callable[[Bank, StageResults | None], int] = lambda bank, results: 0

    def list_paths(self, run_directory: RunDirectory) -> list[Path]:
        return self.outputs(run_directory) + self.temporary_outputs(run_directory)


class StageCost(NamedTuple):
    tokens: float
    flops: float
    steps: int = 0


class Workflow[ContextT: RunContext](ABC):
    """One recipe kind: its context, stages, input validation, cost estimate, metrics and report sections."""

    context_class: type[ContextT]
    stages: Mapping[str, Stage[ContextT]]  # All that the kind has. `context.stage_names` selects and orders them.
    # A recipe key among the recorded inputs of all its stages. It identifies the workflow that wrote a manifest.
    identifying_input: str
    has_episodes: bool  # Whether the stages run episodes, whose lengths a cost estimate cannot know.
    report_sections: ReportSections  # `REPORT_SECTIONS` of the `report` module in the workflow's package.

    @abstractmethod
    def validate_inputs(self, context: ContextT) -> None:
        """Raise InputError for any problem with the data, models or user code that a stage would fail on."""

    @abstractmethod
    def validate_disk_space(self, context: ContextT, pending_stages: Collection[str]) -> None:
        """Raise InputError if this host's disk cannot hold the outputs of `pending_stages`."""

    @abstractmethod
    def estimate_costs(self, context: ContextT, config: DecoderConfig) -> dict[str, StageCost]:
        """Estimate the compute of the stages for which that is possible. `config` describes the trained model."""

    def compute_derived_inputs(self, context: ContextT, stage_name: str) -> StageInputs:
        """Return the inputs of a stage that are not values of its recipe keys. Later stages inherit them."""
        return {}

    def finalize_metrics(self, context: ContextT, metrics: RunMetrics, run_recipe: RunRecipeFn) -> Iterator[RunMetrics]:
        """Yield the run's metrics, given those of its stages. Each value is published; the last one is final."""
        yield metrics
