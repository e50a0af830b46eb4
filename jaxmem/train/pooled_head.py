"""Fitting a pooled model's projection and SID head without backpropagating through its layers.

See `jaxmem.models.pooling` for pooled models.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from jaxmem.config import TrainConfig
from jaxmem.distributed.hosts import gather_array, run_on_primary
from jaxmem.models.decoder import Decoder
from jaxmem.models.pooling import set_pooling_projection
from jaxmem.ops.linear_classifier import fit_class_weights, fit_whitening, get_logit_scale, l2_normalize
from jaxmem.train.packing import WeightedSample
from jaxmem.train.sid_head import collect_target_states, get_sid_token_levels, replace_sid_head
from jaxmem.types import Episode, Segment

MAX_WHITENING_SAMPLES = 3000


def drop_forced_targets(episode: Episode) -> Episode:
    """Drop the targets after the last one with several allowed tokens. The trie and SID embeddings determine those."""
    (segment,) = episode.segments
    if segment.allowed is None:
        return episode
    target_count = 1 + int(np.flatnonzero(segment.allowed.sum(1) > 1).max(initial=0))
    return replace(episode, segments=(_truncate_targets(segment, target_count),))


def fit_projection(model: Decoder, samples: Sequence[WeightedSample], config: TrainConfig) -> Decoder:
    """Fit a projection that whitens the variation among texts of one SID, such as style, length and template."""
    samples = [replace(sample, segment=_truncate_targets(sample.segment, 1)) for sample in samples]
    # Sort by class (the first SID token), in order of first appearance, so that the subset contains whole classes.
    class_ranks: dict[int, int] = {}
    samples.sort(key=lambda sample: class_ranks.setdefault(int(sample.segment.tokens[-1]), len(class_ranks)))
    states, tokens, _ = collect_target_states(model, samples[:MAX_WHITENING_SAMPLES], config, "fit projection")
    return set_pooling_projection(model, run_on_primary(lambda: fit_whitening(states, tokens)))


def fit_sid_classifier(
    model: Decoder,
    samples: Sequence[WeightedSample],
    config: TrainConfig,
    is_trained: Bool[np.ndarray, " sid"] | None = None,
) -> Decoder:
    """Fit the SID head as one linear classifier per level. Rows marked `is_trained` start from their current values."""
    states, tokens, allowed_mask = collect_target_states(model, samples, config, "fit head")
    token_levels, head = get_sid_token_levels(model), np.array(gather_array(model.sid_head))
    is_trained = np.zeros(len(head), bool) if is_trained is None else is_trained
    for level in np.unique(token_levels[tokens]):
        level_rows, level_examples = token_levels == level, token_levels[tokens] == level
        features, labels = l2_normalize(states[level_examples]), tokens[level_examples] - level_rows.argmax()
        class_mask, is_reused = allowed_mask[np.ix_(level_examples, level_rows)], is_trained[level_rows]
        logit_scale = get_logit_scale(class_mask.sum(1).max())
        head_scale = logit_scale / np.linalg.norm(states[level_examples], axis=1).mean()
        initial_weights = np.zeros_like(head[level_rows])
        if is_reused.any():  # Centering removes the shift of `fit_level_shifts`, which the new rows do not have.
            trained_rows = head[level_rows][is_reused]
            initial_weights[is_reused] = (trained_rows - trained_rows.mean(0)) / head_scale + features.mean(0)
        if (class_mask == class_mask[0]).all():
            class_mask = class_mask[:1]
        head[level_rows] = head_scale * fit_class_weights(features, labels, initial_weights, logit_scale, class_mask)
    return replace_sid_head(model, head)


def _truncate_targets(segment: Segment, target_count: int) -> Segment:
    assert segment.allowed is not None
    end = np.flatnonzero(segment.loss_mask)[target_count - 1] + 1
    return Segment(segment.tokens[:end], segment.loss_mask[:end], segment.allowed[:target_count])
