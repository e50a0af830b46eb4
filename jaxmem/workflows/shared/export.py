"""The export stage, which writes the final trained weights in Hugging Face format."""

from typing import TypedDict

from jaxmem.agents.prompts import ALIGNMENT_INSTRUCTIONS
from jaxmem.config import Recipe
from jaxmem.hf.adapter import export_adapter
from jaxmem.hf.export import export_model
from jaxmem.runs.context import RunContext
from jaxmem.workflows.shared.weights import load_weights


class ExportResults(TypedDict):
    dtype: str


def run_export_stage(context: RunContext) -> ExportResults:
    recipe, run_directory = context.recipe, context.run_directory
    model = load_weights(context, context.get_previous_training_stage("export"), full_precision=True)
    tokenizer, dtype, metadata = context.model_tokenizer, recipe.export.dtype, get_prompt_metadata(recipe)
    source_directory = context.base_model_directory
    export_model(model, tokenizer, source_directory, run_directory.hf_directory, dtype=dtype, sid_metadata=metadata)
    if model.config.lora:
        export_adapter(model, tokenizer, recipe.model.source, run_directory.adapter_directory)
    return {"dtype": dtype}


def get_prompt_metadata(recipe: Recipe) -> dict[str, str | int]:
    """Return the settings for prompting the exported model for a SID."""
    return {"instruction": ALIGNMENT_INSTRUCTIONS["query_to_sid"], "max_query_tokens": recipe.model.max_query_tokens}
