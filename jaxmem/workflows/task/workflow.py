"""The task workflow: collect demonstrations, train by SFT and GRPO, then export and evaluate the model."""

from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.runs.workflow import Stage, StageCost, Workflow
from jaxmem.workflows.shared import stages
from jaxmem.workflows.shared.costs import EpisodeCostModel
from jaxmem.workflows.shared.disk_space import validate_export_space
from jaxmem.workflows.shared.stages import list_policy_keys, make_training_stage
from jaxmem.workflows.task.context import TaskContext
from jaxmem.workflows.task.evaluation import run_evaluate_stage
from jaxmem.workflows.task.memex_baselines import run_memex_baselines
from jaxmem.workflows.task.report import REPORT_SECTIONS
from jaxmem.workflows.task.scratch import run_scratch_stage
from jaxmem.workflows.task.training import run_demonstrate_stage, run_grpo_stage, run_sft_stage
from jaxmem.workflows.task.validation import validate_task_inputs

TRAINING_KEYS = ("model.dtype", "lora", "quantise", "train.top_layers")
STAGES: dict[str, Stage[TaskContext]] = {
    "scratch": Stage(
        run_scratch_stage,
        (*stages.EPISODE_KEYS, *list_policy_keys("teacher"), "scratch"),
        outputs=lambda run_directory: [run_directory.scratch_model_directory],
        is_final_output=True,
    ),
    "demonstrate": Stage(
        run_demonstrate_stage,
        (*stages.EPISODE_KEYS, *stages.DEMONSTRATION_KEYS),
        outputs=lambda run_directory: [run_directory.demonstrations_directory],
        is_resumable=True,
    ),
    "sft": make_training_stage("sft", run_sft_stage, *TRAINING_KEYS, "train.row_length"),
    "grpo": make_training_stage("grpo", run_grpo_stage, *stages.EPISODE_KEYS, *TRAINING_KEYS),
    "export": stages.EXPORT_STAGE,
    "evaluate": Stage(run_evaluate_stage, ("data.dev", "data.test", "evaluate"), tracks_run_state=True),
}


class TaskWorkflow(Workflow[TaskContext]):
    context_class = TaskContext
    stages = STAGES
    identifying_input = "task.env"
    has_episodes = True
    report_sections = REPORT_SECTIONS
    validate_disk_space = staticmethod(validate_export_space)
    validate_inputs = staticmethod(validate_task_inputs)
    finalize_metrics = staticmethod(run_memex_baselines)

    def estimate_costs(self, context: TaskContext, config: DecoderConfig) -> dict[str, StageCost]:
        recipe, splits, cost_model = context.recipe, context.task_splits, EpisodeCostModel(context, config)
        held_out_count = min(len(splits.dev), recipe.evaluate.max_dev_queries) + len(splits.test)
        evaluation_tokens = 2 * held_out_count * cost_model.episode_length  # Before and after training.
        return {
            "sft": cost_model.estimate_sft_cost(recipe.sft),
            "grpo": cost_model.estimate_grpo_cost(recipe.grpo),
            "export": StageCost(0, 0),
            "evaluate": StageCost(evaluation_tokens, evaluation_tokens * cost_model.flops_per_token),
        }
