"""The workflow of each recipe kind."""

from typing import Any

from jaxmem.config import Recipe
from jaxmem.runs.manifest import StageInputs
from jaxmem.runs.workflow import Stage, Workflow
from jaxmem.workflows.genmem.workflow import GenMemWorkflow
from jaxmem.workflows.retrieval.workflow import RetrievalWorkflow
from jaxmem.workflows.task.workflow import TaskWorkflow

# By `Recipe.workflow_kind`. A workflow that records another's `identifying_input` must precede it.
WORKFLOWS: dict[str, Workflow[Any]] = {
    "genmem": GenMemWorkflow(),
    "retrieval": RetrievalWorkflow(),
    "task": TaskWorkflow(),
}


def get_workflow(recipe: Recipe) -> Workflow[Any]:
    return WORKFLOWS[recipe.workflow_kind]


def get_recorded_stage(stage_name: str, inputs: StageInputs) -> Stage[Any]:
    """Return a manifest entry's stage, from the workflow that its recorded `inputs` identify."""
    candidates = [workflow for workflow in WORKFLOWS.values() if stage_name in workflow.stages]
    matches = (workflow for workflow in candidates if workflow.identifying_input in inputs)
    return next(matches, candidates[-1]).stages[stage_name]
