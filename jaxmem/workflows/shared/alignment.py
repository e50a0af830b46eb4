"""SID alignment: supervised training that maps queries and experiences to their SIDs, and SIDs to experiences."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from jaxmem.agents.alignment import ExampleCounts, build_alignment_examples, build_general_text_examples
from jaxmem.distributed.preemption import defer_termination
from jaxmem.models.decoder import Decoder
from jaxmem.models.decoder_config import DecoderConfig
from jaxmem.sid.space import Sid
from jaxmem.text.datasets import Experience, Query
from jaxmem.text.synthetic import generate_synthetic_queries
from jaxmem.train import pooled_head, sft
from jaxmem.train.sid_head import fit_level_shifts, fit_sid_head
from jaxmem.types import Episode
from jaxmem.utils.selection import select_from_epochs, subsample_rows
from jaxmem.workflows.shared.context import BankContext
from jaxmem.workflows.shared.trainers import TrainingResults, finalize_training, run_trainer
from jaxmem.workflows.shared.weights import load_initial_model

LEVEL_SHIFT_SAMPLE_COUNT = 400

TaskCounts = dict[str, ExampleCounts]  # By alignment task.


class AlignResults(TrainingResults):
    tasks: TaskCounts


def run_align_stage(context: BankContext) -> AlignResults:
    model = load_initial_model(context)
    episodes, counts = build_alignment_episodes(context, model.config)
    return {"tasks": counts, **train_alignment(context, "align", model, episodes, context.recipe.align.epochs)}


def build_alignment_episodes(context: BankContext, config: DecoderConfig) -> tuple[list[Episode], TaskCounts]:
    """Build the examples for the bank as it was built, mixed with examples from `data.general`."""
    recipe, corpus, general_fraction = context.recipe, context.bank_corpus, context.recipe.align.general
    episodes, counts = build_sid_episodes(context, config, corpus.experiences, corpus.train, context.read_built_sids())
    general_count = round(len(episodes) * general_fraction / (1 - general_fraction)) if context.general_texts else 0
    if general_count:
        texts = select_from_epochs(context.general_texts, range(general_count), recipe.seed)
        general_episodes, counts["general"] = build_general_text_examples(context.model_tokenizer, texts, recipe.model)
        episodes += general_episodes
    return episodes, counts


def build_sid_episodes(
    context: BankContext,
    config: DecoderConfig,
    experiences: Sequence[Experience],
    queries: Sequence[Query],
    sids: Mapping[str, Sid],
) -> tuple[list[Episode], TaskCounts]:
    """Build the examples for the experiences whose IDs are in `sids`. The others have been deleted from the bank."""
    recipe, max_examples = context.recipe, context.recipe.align.max_examples
    experiences = [experience for experience in experiences if experience.id in sids]
    queries = [query for query in queries if query.experience_id in sids]
    experiences = subsample_rows(experiences, max_examples, recipe.seed)
    synthetic_queries = generate_synthetic_queries(experiences, queries, recipe.align.synthetic, recipe.seed)
    queries = subsample_rows(queries, max_examples, recipe.seed)
    if not max_examples:
        queries += synthetic_queries
    elif len(queries) < max_examples:
        queries += subsample_rows(synthetic_queries, max_examples - len(queries), recipe.seed)
    tokenizer = context.model_tokenizer
    return build_alignment_examples(config, tokenizer, experiences, queries, sids, recipe.model, recipe.align)


def train_alignment(
    context: BankContext,
    stage: str,
    model: Decoder,
    episodes: list[Episode],
    num_epochs: int,
    is_token_trained: Bool[np.ndarray, " sid_token"] | None = None,
) -> TrainingResults:
    """Fit the SID head, then train on `episodes`. `is_token_trained` is None if the model has not been aligned yet."""
    recipe, config = context.recipe, context.recipe.align
    samples = full_sid_samples = sft.build_sft_samples(episodes, dict(config.tasks))
    if recipe.effective_pool_after:
        samples = sft.build_sft_samples(list(map(pooled_head.drop_forced_targets, episodes)), dict(config.tasks))

    def fit_head(model: Decoder) -> Decoder:
        sid_samples = [sample for sample in samples if sample.segment.allowed is not None]
        if not (sid_samples := select_distinct_items(sid_samples, config.fit_head, recipe.seed)):
            return model
        if not recipe.effective_pool_after:
            return fit_sid_head(model, sid_samples, recipe.train) if is_token_trained is None else model
        if is_token_trained is None:
            model = pooled_head.fit_projection(model, sid_samples, recipe.train)
        return pooled_head.fit_sid_classifier(model, sid_samples, recipe.train, is_token_trained)

    options = {"num_epochs": num_epochs, "max_steps": config.max_steps, "rows_per_step": config.rows}
    trainer = sft.SFTTrainer(model, samples, config, recipe.train, seed=recipe.seed, **options)
    with defer_termination():
        model = run_trainer(context, stage, model, trainer, warm_start=fit_head)
        if config.normalise != "vocabulary":
            shift_samples = select_distinct_items(full_sid_samples, LEVEL_SHIFT_SAMPLE_COUNT, recipe.seed)
            model = fit_level_shifts(model, shift_samples, recipe.train)
        return finalize_training(context, stage, model, trainer)


def select_distinct_items[T](items: Sequence[T], max_count: int, seed: int) -> list[T]:
    """Return at most `max_count` of `items`, in random order and without repetition."""
    return select_from_epochs(items, range(min(max_count, len(items))), seed)
