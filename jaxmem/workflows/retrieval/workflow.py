"""The retrieval workflow: build a bank, train a model to generate its SIDs, then index and evaluate it."""

from dataclasses import replace

from jaxmem.errors import InputError
from jaxmem.hf.load import load_reranker
from jaxmem.runs.hashing import hash_value
from jaxmem.runs.manifest import StageInputs
from jaxmem.runs.workflow import Stage, Workflow
from jaxmem.sid.collisions import check_capacity
from jaxmem.sid.space import SidSpace
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.retrieval.costs import estimate_retrieval_costs
from jaxmem.workflows.retrieval.evaluation import run_evaluate_stage
from jaxmem.workflows.retrieval.indexing import run_index_stage
from jaxmem.workflows.retrieval.report import REPORT_SECTIONS
from jaxmem.workflows.retrieval.training import run_grpo_stage, run_teach_stage
from jaxmem.workflows.shared.bank_building import run_bank_stage
from jaxmem.workflows.shared.disk_space import validate_export_space
from jaxmem.workflows.shared.stages import ALIGN_STAGE, EMBED_STAGE, EXPORT_STAGE, make_training_stage
from jaxmem.workflows.shared.validation import validate_base_model

STAGES: dict[str, Stage[RetrievalContext]] = {
    "embed": EMBED_STAGE,
    "bank": Stage(
        run_bank_stage,
        ("seed", "codebook"),
        outputs=lambda run_directory: [run_directory.bank_path, run_directory.codebook_path],
        is_final_output=True,
        overwrites_bank=True,
    ),
    "align": ALIGN_STAGE,
    "grpo": make_training_stage("grpo", run_grpo_stage),
    "teach": replace(make_training_stage("teach", run_teach_stage), is_incremental=True),
    "export": EXPORT_STAGE,
    "index": Stage(
        run_index_stage,
        (),
        outputs=lambda run_directory: [run_directory.index_path],
        is_final_output=True,
        reruns_automatically=True,
        tracks_run_state=True,
    ),
    "evaluate": Stage(
        run_evaluate_stage,
        ("data.dev", "data.test", "search", "evaluate"),
        outputs=lambda run_directory: [run_directory.fusion_path],
        is_final_output=True,
        reruns_automatically=True,
        tracks_run_state=True,
    ),
}


class RetrievalWorkflow(Workflow[RetrievalContext]):
    context_class = RetrievalContext
    stages = STAGES
    identifying_input = "embedder.source"
    has_episodes = False
    report_sections = REPORT_SECTIONS
    validate_disk_space = staticmethod(validate_export_space)
    estimate_costs = staticmethod(estimate_retrieval_costs)

    def validate_inputs(self, context: RetrievalContext) -> None:
        recipe, corpus = context.recipe, context.bank_corpus
        context.device_mesh, context.general_texts  # noqa: B018 (Loading validates them.)
        space = SidSpace(context.level_sizes)
        if recipe.codebook.collisions == "separate":
            check_capacity(space, corpus.unique_text_count)
        if "align" in recipe.stages:
            if not (corpus.train or recipe.align.tasks.experience_to_sid or recipe.align.synthetic):
                raise InputError("with no data.train, align.tasks.experience_to_sid or align.synthetic must be above 0")
            validate_base_model(context, [recipe.lora])
        context.text_embedder  # noqa: B018
        if "evaluate" in recipe.stages and recipe.search.reranker:
            load_reranker(recipe.search.reranker)

    def compute_derived_inputs(self, context: RetrievalContext, stage_name: str) -> StageInputs:
        recipe, corpus = context.recipe, context.bank_corpus
        if stage_name == "bank" and not (recipe.codebook.levels or recipe.effective_pool_after):
            # A pooled model gets other automatic level sizes, so enabling pooling must invalidate the bank.
            return {"codebook.levels": list(context.level_sizes)}
        if stage_name == "teach":  # The texts are not hashed, because rewriting an entry does not change its SID.
            return {"teach.data": hash_value(([experience.id for experience in corpus.added], corpus.added_train))}
        return {}
