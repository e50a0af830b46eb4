"""The symbolic probe: measures whether SID tokens alone, without the entries' texts, help the planner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmem.evaluate.intervals import ConfidenceInterval, compute_mean_interval
from jaxmem.genmem.agent import GenMemAgent, validate_scores
from jaxmem.genmem.memory_lookup import truncate_middle
from jaxmem.genmem.retriever import SupportText
from jaxmem.genmem.task_instance import TaskInstance
from jaxmem.memory.overlay import Overlay
from jaxmem.utils.progress import track_progress
from jaxmem.workflows.genmem.roles import RoleLoader

PROBE_BEAM_WIDTHS = (1, 5, 10)

# "nothing" is the success rate without support. "beams_N" maps each kind of support to its success rate.
type ProbeResults = dict[str, ConfidenceInterval | dict[str, ConfidenceInterval]]


def run_symbolic_probe(
    roles: RoleLoader, agent: GenMemAgent, instances: Sequence[TaskInstance], bank: Overlay
) -> ProbeResults:
    """Return the success rate for each kind of support. The mid-trained model plans, as it can read SID tokens.

    The "shuffled" control gives each task the full SIDs of another task.
    """
    context, retriever, depth = roles.context, agent.retriever, len(bank.space.levels)
    planner = roles.create_local_planner(roles.load_frozen_model("retriever", ()), context.chat_format)
    queries, banks = [instance.query for instance in instances], [bank] * len(instances)
    permutation = np.random.default_rng(context.recipe.seed).permutation(len(instances))
    control_indices = dict(zip(permutation.tolist(), np.roll(permutation, 1).tolist(), strict=True))

    def measure_success(supports: Sequence[SupportText] | None) -> ConfidenceInterval:
        planner_results = planner.run_episodes(instances, supports)
        validate_scores(planner_results, "the symbolic probe")
        return compute_mean_interval(result.success_score for result in planner_results)

    results: ProbeResults = {"nothing": measure_success(None)}
    with track_progress("symbolic probe", len(PROBE_BEAM_WIDTHS)) as update_progress:
        for completed_count, beam_width in enumerate(PROBE_BEAM_WIDTHS, 1):
            supports_by_name: dict[str, list[SupportText]] = {}
            for level in range(1, depth + 1):
                rankings = retriever.generate_sids(queries, banks, beam_width, level)
                sid_strings = ("".join(f"{bank.space.spell(sid)}\n" for sid in sids) for sids in rankings)
                supports_by_name[f"prefix_{level}"] = [SupportText(sid_prefixes=text) for text in sid_strings]
            full_sids = supports_by_name[f"prefix_{depth}"]
            supports_by_name["shuffled"] = [full_sids[control_indices[i]] for i in range(len(instances))]
            max_tokens = context.recipe.model.max_text_tokens
            texts = ("\n".join(truncate_middle(bank.text(sid), max_tokens) for sid in sids) for sids in rankings)
            supports_by_name["text"] = list(map(SupportText, texts))
            config = retriever.retriever_config.model_copy(update={"beams": beam_width, "keep": beam_width})
            wide_retriever = replace(retriever, retriever_config=config)
            supports_by_name["rewritten"] = wide_retriever.retrieve_supports(queries, banks)
            results[f"beams_{beam_width}"] = {name: measure_success(items) for name, items in supports_by_name.items()}
            update_progress(completed_count)
    return results
