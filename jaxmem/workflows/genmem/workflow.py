"""The GenMem workflow: cold start, mid-training, RL for each role, then evolution and evaluation of the bank."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from jaxmem.memory.bank import Bank
from jaxmem.memory.journal import Journal
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.runs.manifest import StageInputs, StageResults
from jaxmem.runs.workflow import RunMetrics, RunRecipeFn, Stage, StageCost, Workflow
from jaxmem.workflows.genmem import cold_start, evaluation, evolution, training
from jaxmem.workflows.genmem.context import GenMemContext
from jaxmem.workflows.genmem.report import REPORT_SECTIONS
from jaxmem.workflows.genmem.roles import GENMEM_ROLES
from jaxmem.workflows.genmem.validation import validate_genmem_inputs
from jaxmem.workflows.shared import stages
from jaxmem.workflows.shared.costs import EpisodeCostModel
from jaxmem.workflows.shared.disk_space import validate_export_space
from jaxmem.workflows.shared.stages import list_policy_keys, list_section_keys, make_training_stage

PLANNER_KEYS = (*list_policy_keys("planner"), *list_section_keys("planner", "style taught stack"), "reward.score")
DISTILLATION_KEYS = (*list_policy_keys("teacher"), "data.runs", "cold_start.attempts", "model.max_text_tokens")
RESPONSE_TEMPLATE_KEYS = (
    *list_section_keys("retriever", "thought_tokens max_tokens keep"),
    *list_section_keys("evolver", "thought_tokens max_tokens"),
)
INFERENCE_KEYS = ("retriever.beams", "search", "evaluate.temperature")


def _make_rl_stage(role: str) -> Stage[GenMemContext]:
    keys = (f"{role}.grpo", f"{role}.lora", "practice", "reward", *INFERENCE_KEYS, *list_policy_keys("judge"))
    return replace(make_training_stage(f"{role}_rl", partial(training.run_rl_stage, role), *keys), is_final_output=True)


def _count_evolve_writes(bank: Bank, results: StageResults | None) -> int:
    return results["bank_revision"] if results else Journal(bank).revisions()


# Checkpoints are final outputs: evolution and evaluation load them instead of the exports, so roles can share a base.
STAGES: dict[str, Stage[GenMemContext]] = {
    "cold_start": Stage(
        cold_start.run_cold_start_stage,
        ("method", *stages.EPISODE_KEYS, *PLANNER_KEYS, *DISTILLATION_KEYS),
        outputs=lambda run_directory: [run_directory.cold_start_directory],
        is_resumable=True,
        is_final_output=True,
    ),
    "scratch": Stage(
        cold_start.run_scratch_stage,
        ("scratch", "data.experiences"),
        outputs=lambda run_directory: [run_directory.scratch_model_directory],
        is_final_output=True,
    ),
    "embed": stages.EMBED_STAGE,
    "bank": Stage(
        cold_start.run_bank_stage,
        ("codebook", "cold_start"),
        outputs=lambda run_directory: [run_directory.built_bank_path, run_directory.codebook_path],
        temporary_outputs=lambda run_directory: [run_directory.merges_directory],
        is_resumable=True,
        is_final_output=True,
    ),
    "align": replace(stages.ALIGN_STAGE, is_final_output=True),
    "demonstrate": Stage(
        training.run_demonstrate_stage,
        (*stages.DEMONSTRATION_KEYS, *RESPONSE_TEMPLATE_KEYS, *list_section_keys("practice", "rounds empty crossed")),
        outputs=lambda run_directory: [run_directory.demonstrations_directory],
        is_resumable=True,
    ),
    "midtrain": replace(make_training_stage("midtrain", training.run_midtrain_stage), is_final_output=True),
    **{f"{role}_rl": _make_rl_stage(role) for role in GENMEM_ROLES},
    "export": Stage(
        training.run_export_stage,
        ("export",),
        outputs=lambda run_directory: [*stages.EXPORT_STAGE.outputs(run_directory), run_directory.roles_directory],
        is_final_output=True,
    ),
    "evolve": Stage(
        evolution.run_evolve_stage,
        ("evolve", "data.stream", "data.dev", *INFERENCE_KEYS),
        outputs=lambda run_directory: [
            run_directory.bank_path,
            run_directory.pre_drift_bank_path,
            run_directory.evolution_directory,
        ],
        is_resumable=True,
        is_final_output=True,
        overwrites_bank=True,
        count_bank_writes=_count_evolve_writes,
    ),
    "evaluate": Stage(evaluation.run_evaluate_stage, ("data.test", "evaluate"), tracks_run_state=True),
}


class GenMemWorkflow(Workflow[GenMemContext]):
    context_class = GenMemContext
    stages = STAGES
    identifying_input = "method"
    has_episodes = True
    report_sections = REPORT_SECTIONS
    validate_inputs = staticmethod(validate_genmem_inputs)

    def validate_disk_space(self, context: GenMemContext, pending_stages: Collection[str]) -> None:
        # It exports the retriever and the evolver, and evaluates checkpoints.
        validate_export_space(context, pending_stages, model_count=2, evaluates_export=False)

    def estimate_costs(self, context: GenMemContext, config: DecoderConfig) -> dict[str, StageCost]:
        recipe, cost_model = context.recipe, EpisodeCostModel(context, config)
        costs = {f"{role}_rl": cost_model.estimate_grpo_cost(getattr(recipe, role).grpo) for role in GENMEM_ROLES}
        return costs | {"midtrain": cost_model.estimate_sft_cost(recipe.midtrain), "export": StageCost(0, 0)}

    def compute_derived_inputs(self, context: GenMemContext, stage_name: str) -> StageInputs:
        # Adding an RL stage with default settings changes no other input, but must invalidate the later stages.
        return {"stages": list(context.stage_names[: context.stage_names.index(stage_name) + 1])}

    def finalize_metrics(
        self, context: GenMemContext, metrics: RunMetrics, run_recipe: RunRecipeFn
    ) -> Iterator[RunMetrics]:
        metrics["data"]["dropped_as_overlapping"] = context.genmem_inputs.dropped_count
        metrics["genmem"] = metrics.pop("evaluate", {})
        yield metrics
