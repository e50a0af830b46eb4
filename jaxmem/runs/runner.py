"""The stage runner: runs the unfinished stages of any workflow and discards the stale ones."""

import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jax
import tomli_w

from jaxmem.distributed import hosts
from jaxmem.distributed.preemption import raise_if_preempted
from jaxmem.errors import InputError
from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import SERVING_STREAM, Journal
from jaxmem.runs import stage_inputs
from jaxmem.runs.bank_state import has_bank_changed
from jaxmem.runs.context import RunContext
from jaxmem.runs.manifest import StageInputs, StageRecord
from jaxmem.runs.workflow import RunMetrics, Stage, Workflow
from jaxmem.utils.progress import console
from jaxmem.version import VERSION

RECORDED_LIBRARIES = ("jax", "jaxlib", "optax", "orbax-checkpoint", "grain", "transformers", "tokenizers", "numpy")


@dataclass(frozen=True)
class StageRunner[ContextT: RunContext]:
    workflow: Workflow[ContextT]
    context: ContextT
    # Looks up a manifest entry's stage by its name and inputs. Another workflow may have written the entry.
    get_recorded_stage: Callable[[str, StageInputs], Stage[Any]]

    @cached_property
    def inputs_by_stage(self) -> dict[str, StageInputs]:
        return stage_inputs.compute_stage_inputs(self.workflow, self.context)

    def validate_run(self) -> None:
        """Validate the stored files and the recipe's inputs, and compare the inputs between hosts."""
        context, run_directory = self.context, self.context.run_directory
        stage_inputs.validate_settings_across_hosts(context.recipe)
        run_directory.validate_run_or_empty()
        context.verify_shared_files(missing_ok=True)
        for path in (run_directory.bank_path, run_directory.built_bank_path, run_directory.pre_drift_bank_path):
            if path.exists():
                with Bank.open(path) as bank:
                    bank.database.verify_contents(path)
        self.workflow.validate_inputs(context)
        all_inputs = {key: value for inputs in self.inputs_by_stage.values() for key, value in inputs.items()}
        hosts.validate_same_across_hosts(all_inputs, stage_inputs.HOST_MISMATCH_HINT)

    def run_stages(self) -> RunMetrics:
        """Run the pending stages and return the results of all stages. The caller holds the run's lock."""
        context, run_directory = self.context, self.context.run_directory
        self._discard_stale_stages()
        pending_stages = self._find_pending_stages()
        self.workflow.validate_disk_space(context, pending_stages)
        for name in pending_stages:
            stage = self.workflow.stages[name]
            if stage.overwrites_bank and not self._can_resume(name):
                missing_files = run_directory.find_missing_files(name) if name in run_directory.read_manifest() else []
                reason = f"{', '.join(missing_files) or f'the {name} stage'} is missing"
                self._validate_bank_unedited(name, stage, reason)
        self._write_config()
        for name in context.stage_names:
            if name in pending_stages:
                self._run_stage(name)
            else:
                console.print(f"{name}: already done")
        results = {name: run_directory.get_stage_results(name) for name in context.stage_names}
        return {"data": context.row_counts, **results}

    def find_stale_stages(self) -> dict[str, list[Path]]:
        """Return the paths to delete for each recorded stage that the recipe lacks or has other inputs for.

        Raises InputError if one of these stages must not be discarded.
        """
        run_directory, stale_stages = self.context.run_directory, {}
        incremental_prefixes = tuple(f"{name}." for name, stage in self.workflow.stages.items() if stage.is_incremental)
        for name, record in run_directory.read_manifest().items():
            inputs = self.inputs_by_stage.get(name, {})
            if (changed_key := stage_inputs.find_changed_input(record["inputs"], inputs)) is None:
                continue
            reason = f"{stage_inputs.describe_input(changed_key)} has changed since the {name} stage ran"
            stage = self.get_recorded_stage(name, record["inputs"])
            paths = stage.list_paths(run_directory)
            is_incremental = stage.is_incremental or changed_key.startswith(incremental_prefixes)
            is_automatic = stage.reruns_automatically or is_incremental
            if not (self.context.allow_rebuild or is_automatic) and run_directory.list_files(paths):
                raise InputError(
                    f"{run_directory.run_uri}: {reason}; choose another --out, "
                    "or add --redo to discard that stage and the later ones"
                )
            if stage.overwrites_bank:
                self._validate_bank_unedited(name, stage, reason)
            # During an automatic update, final outputs stay usable until their stage runs again.
            stale_stages[name] = [] if is_automatic and inputs and stage.is_final_output else paths
        return stale_stages

    def _discard_stale_stages(self) -> None:
        run_directory = self.context.run_directory
        report_inputs = *run_directory.logger.paths, run_directory.metrics_path, run_directory.evolution_directory
        run_directory.discard_checksums(*report_inputs, only_missing=True)
        for name, paths in reversed(self.find_stale_stages().items()):
            run_directory.update_manifest(name, None)
            run_directory.rewind_log(name)
            profile_directory = run_directory.get_profile_directory(name)
            run_directory.remove_paths(run_directory.metrics_path, run_directory.report_path, profile_directory, *paths)

    def _find_pending_stages(self) -> set[str]:
        """Return the stages that are unfinished or outdated, or whose outputs are missing but still needed."""
        run_directory, names, stages = self.context.run_directory, self.context.stage_names, self.workflow.stages
        pending_stages = set[str]()
        for name, next_name in reversed(list(zip_longest(names, names[1:]))):
            are_outputs_needed = stages[name].is_final_output or next_name in pending_stages
            is_finished = run_directory.get_stage_results(name) is not None
            if not is_finished or (are_outputs_needed and not run_directory.has_stage_outputs(name)):
                pending_stages.add(name)
        for index, name in enumerate(names):
            results = run_directory.get_stage_results(name) if stages[name].tracks_run_state else None
            follows_pending = not pending_stages.isdisjoint(names[:index])
            if results is not None and (follows_pending or has_bank_changed(run_directory, results)):
                pending_stages.add(name)
        return pending_stages

    def _can_resume(self, name: str) -> bool:
        """Return whether the stage is unfinished, and would continue from partial outputs if it has any."""
        return self.workflow.stages[name].is_resumable and self.context.run_directory.get_stage_results(name) is None

    def _write_config(self) -> None:
        recipe, run_directory = self.context.recipe, self.context.run_directory
        versions = {"jaxmem": VERSION, "python": platform.python_version()}
        versions |= {name: version(name) for name in RECORDED_LIBRARIES}
        # A stored `memex.enabled = false` would prevent `--set memex.mode=...` on this file from enabling Memex.
        settings = recipe.model_dump(exclude_none=True, exclude=None if recipe.memex.enabled else {"memex"})
        run_directory.write_text(run_directory.config_path, tomli_w.dumps(settings | {"versions": versions}))

    def _run_stage(self, name: str) -> None:
        run_directory, stage = self.context.run_directory, self.workflow.stages[name]
        inputs = self.inputs_by_stage[name]
        paths, episodes_directory = stage.list_paths(run_directory), run_directory.logger.episodes_directory / name
        raise_if_preempted()
        start_time = time.perf_counter()
        # Stale entries have been discarded, so an entry without results is an interrupted run with the same inputs.
        if not (self._can_resume(name) and name in run_directory.read_manifest()):
            run_directory.remove_paths(*([] if stage.reruns_automatically else paths))
            run_directory.update_manifest(name, {"inputs": inputs})
        run_directory.discard_checksums(*paths, only_missing=True)
        run_directory.discard_checksums(episodes_directory)
        if stage.is_resumable:
            run_directory.verify_files(*paths)

        results = stage.run_fn(self.context)

        outputs = stage.outputs(run_directory)
        record = StageRecord(inputs=inputs, results=results, files=run_directory.list_files(outputs))
        run_directory.update_manifest(name, record, [*outputs, episodes_directory])
        run_directory.remove_paths(*stage.temporary_outputs(run_directory))
        seconds = time.perf_counter() - start_time
        devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
        run_directory.logger.write_event(name, finished=True, seconds=seconds, devices=devices)
        run_directory.record_events()
        hosts.wait_at_barrier()  # The next stage may read files that only host 0 has written.
        console.print(f"{name}: done in {seconds:.0f} s")

    def _validate_bank_unedited(self, name: str, stage: Stage[Any], reason: str) -> None:
        """Raise InputError if the bank has writes that rerunning `stage` would not reproduce."""
        run_directory = self.context.run_directory
        if not run_directory.bank_path.exists():
            return
        with Bank.open(run_directory.bank_path) as bank:
            stage_write_count = stage.count_bank_writes(bank, run_directory.get_stage_results(name))
            if bank.revision != stage_write_count or Journal(bank).cursor(SERVING_STREAM):
                raise InputError(
                    f"{run_directory.run_uri}: {reason}, but the bank has been written to, "
                    "and rebuilding it would lose those writes"
                )
