"""The training stages that follow alignment: GRPO on SID retrieval, and alignment for added entries."""

import numpy as np

from jaxmem.agents.retriever import SidRetrievalTask
from jaxmem.config import Rollout
from jaxmem.distributed.sharding import shard_host_array
from jaxmem.memory.bank import Bank
from jaxmem.retrieval.insertion import add_experiences
from jaxmem.rollout.grpo_rollouts import GRPORolloutFn
from jaxmem.sid.trie import Trie
from jaxmem.text.datasets import Query
from jaxmem.tokenization.queries import truncate_queries
from jaxmem.workflows.retrieval.context import RetrievalContext
from jaxmem.workflows.shared.alignment import AlignResults, build_sid_episodes, select_distinct_items, train_alignment
from jaxmem.workflows.shared.trainers import TrainingResults, train_grpo
from jaxmem.workflows.shared.weights import load_weights


class TeachResults(AlignResults):
    experiences: int  # The number added since the bank was built.
    replayed: int  # The number of examples for the original experiences.


def run_grpo_stage(context: RetrievalContext) -> TrainingResults:
    recipe, corpus, levels = context.recipe, context.bank_corpus, context.sid_space.levels
    model, sids = load_weights(context, context.get_previous_training_stage("grpo")), context.read_built_sids()
    queries = corpus.train or [Query(experience.text, experience.id) for experience in corpus.experiences]
    texts = truncate_queries(context.model_tokenizer, [query.query for query in queries], recipe.model.max_query_tokens)
    task = SidRetrievalTask(texts, [sids[query.experience_id] for query in queries])
    trie = shard_host_array(Trie.from_codes(levels, list(sids.values())), context.device_mesh)
    # The queries are already truncated, and a reply is one SID.
    rollout_config = Rollout(max_tokens=len(levels), max_context=2**31, lanes=recipe.rollout.lanes)
    rollout_fn = GRPORolloutFn(task, context.chat_format, recipe.grpo, rollout_config, recipe.seed, trie)
    return train_grpo(context, "grpo", model, rollout_fn, recipe.grpo, rollout_config.max_tokens)


def run_teach_stage(context: RetrievalContext) -> TeachResults:
    """Align the model to all entries added since the build, while replaying examples of the original entries.

    It always starts from the previous stage's weights, not from those of an earlier run of this stage.
    """
    recipe, corpus, run_directory = context.recipe, context.bank_corpus, context.run_directory
    with Bank.open(run_directory.bank_path) as bank:
        sids = {source_id: entry.codes for entry in bank.entries() for source_id in entry.experience_ids}
        if missing_experiences := [experience for experience in corpus.added if experience.id not in sids]:
            new_entries = add_experiences(run_directory, bank, recipe, context.text_embedder, missing_experiences)
            sids |= {source_id: entry.codes for entry in new_entries for source_id in entry.experience_ids}
            run_directory.upload_changes()
    model = load_weights(context, context.get_previous_training_stage("teach"))
    new_episodes, counts = build_sid_episodes(context, model.config, corpus.added, corpus.added_train, sids)
    original_episodes, _ = build_sid_episodes(context, model.config, corpus.experiences, corpus.train, sids)
    replay_episodes = select_distinct_items(original_episodes, recipe.teach.replay, recipe.seed)

    is_token_trained = np.zeros(model.config.sid_vocab_size, bool)
    is_token_trained[np.add(list(context.read_built_sids().values()), context.sid_space.level_offsets).ravel()] = True
    episodes = new_episodes + replay_episodes
    results = train_alignment(context, "teach", model, episodes, recipe.teach.epochs, is_token_trained)
    return {"experiences": len(corpus.added), "tasks": counts, "replayed": len(replay_episodes), **results}
