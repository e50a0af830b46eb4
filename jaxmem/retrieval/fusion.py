"""Score fusion: combines a candidate's signals into one probability, with weights fitted on held-out queries.

The model has two parts. A softmax ranks the candidates, and a logistic regression estimates whether the query is
answerable, that is, whether the bank has its entry. Entries with training queries (stored key "practised") and
entries without (key "new") have separate ranking weights, since only text signals exist for the latter. The fit
simulates new entries by masking training queries, and unanswerable queries by masking the correct entry.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_expit, log_softmax, logsumexp

from jaxmem.errors import validate_format_version
from jaxmem.hf.source import read_json
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.index import TEXT_SIGNALS, TRAINED_SIGNALS
from jaxmem.utils.atomic_io import write_text_atomically

FORMAT_VERSION = 1
# "generated" is the SID's log-probability in beam search. The index module describes the other signals.
SIGNAL_NAMES = ("generated", "reranker", *TEXT_SIGNALS, *TRAINED_SIGNALS)

# Defaults, rounded from fits on the dev splits of ToolE and tldr. The keys are stored in fusion files.
PRIOR_WEIGHTS = {
    "practised": {
        "generated": 0.45,
        "reranker": 0.12,
        "dense": 1.5,
        "words": 0.03,
        "head": 5.0,
        "asked": 0.05,
        "phrases": 0.12,
        "matches": 0.12,
    },
    "new": {"reranker": 0.25, "dense": 10.0, "words": 0.4, "constant": -1.5},
    "answerable": {"total": 0.3, "lead": 2.5, "closest": 2.0, "length": -0.3, "constant": -2.0},
}
PRIOR_STRENGTH = 4.0  # The L2 penalty toward PRIOR_WEIGHTS, in units of one query, on standardized features.
NUM_FOLDS = 5  # Each entry is treated as new in exactly one fold.
MIN_LOG_SCORE = -20.0  # The lower bound of log-probability and log-partition features.
MASKED_SCORE = -1e9

FusionWeights = Mapping[str, Mapping[str, float]]


class Candidates(NamedTuple):
    flat_indices: Int[np.ndarray, "query candidate"]  # Padded with INVALID_INDEX.
    signals: Float[np.ndarray, "query candidate signal"]
    has_training_queries: Bool[np.ndarray, "query candidate"]
    query_word_counts: Int[np.ndarray, " query"]

    @property
    def is_valid(self) -> Bool[np.ndarray, "query candidate"]:
        return self.flat_indices != INVALID_INDEX

    def get_signal(self, name: str) -> Float[np.ndarray, "query candidate"]:
        return self.signals[..., SIGNAL_NAMES.index(name)]

    def mask_candidates(self, mask: Bool[np.ndarray, "query candidate"]) -> "Candidates":
        return self._replace(flat_indices=np.where(mask, INVALID_INDEX, self.flat_indices))


def concatenate_candidates(parts: Sequence[Candidates]) -> Candidates:
    return Candidates(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class ScoreFusion:
    weights: FusionWeights = field(default_factory=lambda: PRIOR_WEIGHTS)

    def __call__(self, candidates: Candidates) -> Float[np.ndarray, "query candidate"]:
        """Return log P(candidate is correct). The remaining probability mass is P(no entry matches)."""
        logits = self._compute_logits(candidates)
        calibration_features = _compute_calibration_features(candidates, logits)
        answerable_logprob = log_expit(calibration_features @ _flatten_weights(self.weights, "answerable"))
        return np.where(candidates.is_valid, log_softmax(logits, axis=1) + answerable_logprob[:, None], -np.inf)

    def fit_weights(
        self, candidates: Candidates, is_correct: Bool[np.ndarray, "query candidate"], unanswerable_fraction: float
    ) -> "ScoreFusion":
        """Fit the weights for traffic in which `unanswerable_fraction` of the queries have no entry."""
        folds, fold_weights = zip(*_simulate_folds(candidates), strict=True)
        simulated, example_weights = concatenate_candidates(folds), np.repeat(fold_weights, len(is_correct))
        is_correct = np.tile(is_correct, (len(folds), 1))
        has_answer = is_correct.any(1)
        ranking_weights = _fit_softmax_regression(
            _compute_ranking_features(simulated)[has_answer],
            simulated.is_valid[has_answer],
            is_correct[has_answer].argmax(1),
            example_weights[has_answer],
            _flatten_weights(PRIOR_WEIGHTS, "practised", "new"),
        )
        ranker = replace(self, weights={**PRIOR_WEIGHTS, **_unflatten_weights(ranking_weights, "practised", "new")})

        # Logistic regression as a two-way softmax, with zero features for the "unanswerable" choice.
        with_unanswerable = concatenate_candidates([simulated, simulated.mask_candidates(is_correct)])
        features = _compute_calibration_features(with_unanswerable, ranker._compute_logits(with_unanswerable))
        calibration_weights = _fit_softmax_regression(
            np.stack([np.zeros_like(features), features], axis=1),
            np.ones((len(features), 2), bool),
            np.concatenate([has_answer, np.zeros_like(has_answer)]).astype(int),
            np.concatenate([(1 - unanswerable_fraction) * example_weights, unanswerable_fraction * example_weights]),
            _flatten_weights(PRIOR_WEIGHTS, "answerable"),
        )
        return replace(self, weights={**ranker.weights, **_unflatten_weights(calibration_weights, "answerable")})

    def save_to_file(self, path: Path) -> None:
        write_text_atomically(path, json.dumps({"format": FORMAT_VERSION, "weights": self.weights}, indent=1) + "\n")

    @classmethod
    def load_from_file(cls, path: Path) -> "ScoreFusion":
        """Load the weights, or return the default weights if `path` does not exist."""
        record = read_json(path, {"format": FORMAT_VERSION, "weights": PRIOR_WEIGHTS})
        validate_format_version(path, record.get("format"), FORMAT_VERSION)
        return cls(record["weights"])

    def _compute_logits(self, candidates: Candidates) -> Float[np.ndarray, "query candidate"]:
        logits = _compute_ranking_features(candidates) @ _flatten_weights(self.weights, "practised", "new")
        return np.where(candidates.is_valid, logits, MASKED_SCORE)


def compute_text_score(dense: np.ndarray, words: np.ndarray) -> np.ndarray:
    """Score candidates by their text signals only, to select those to rerank."""
    return PRIOR_WEIGHTS["new"]["dense"] * dense + PRIOR_WEIGHTS["new"]["words"] * words


def _simulate_folds(candidates: Candidates) -> Iterator[tuple[Candidates, float]]:
    """Yield (candidates, weight): first unchanged, then with each fold's entries treated as new."""
    yield candidates, 0.5
    # Hash each SID to a fold, so that an entry has the same fold in all queries.
    fold_ids = np.random.default_rng(0).integers(NUM_FOLDS, size=2**16 + 1)[candidates.flat_indices % (2**16 + 1)]
    for fold in range(NUM_FOLDS):
        has_training_queries = candidates.has_training_queries & (fold_ids != fold)
        yield candidates._replace(has_training_queries=has_training_queries), 0.5 / NUM_FOLDS


def _compute_ranking_features(candidates: Candidates) -> Float[np.ndarray, "query candidate feature"]:
    columns = {name: candidates.get_signal(name) for name in SIGNAL_NAMES}
    columns["constant"] = np.ones(candidates.has_training_queries.shape)
    # Normalize over trained entries only: the model's probability for a SID that it never learned is meaningless.
    beam_scores = np.where(candidates.has_training_queries & candidates.is_valid, columns["generated"], MASKED_SCORE)
    columns["generated"] = np.maximum(log_softmax(beam_scores, axis=1), MIN_LOG_SCORE)
    group_masks = {"practised": candidates.has_training_queries, "new": ~candidates.has_training_queries}
    return np.stack([columns[name] * mask for group, mask in group_masks.items() for name in PRIOR_WEIGHTS[group]], -1)


def _compute_calibration_features(candidates: Candidates, logits: np.ndarray) -> Float[np.ndarray, "query feature"]:
    log_partition = np.maximum(logsumexp(logits, axis=1), MIN_LOG_SCORE)
    features = {
        "total": log_partition,
        "lead": np.exp(logits.max(1) - log_partition),  # The top candidate's probability.
        "closest": candidates.get_signal("dense").max(1, where=candidates.is_valid, initial=0),
        "length": np.log1p(candidates.query_word_counts),
        "constant": np.ones(len(logits)),
    }
    return np.stack([features[name] for name in PRIOR_WEIGHTS["answerable"]], -1)


def _fit_softmax_regression(
    features: Float[np.ndarray, "example choice feature"],
    choice_mask: Bool[np.ndarray, "example choice"],
    labels: Int[np.ndarray, " example"],
    example_weights: Float[np.ndarray, " example"],
    prior: Float[np.ndarray, " feature"],
) -> Float[np.ndarray, " feature"]:
    """Return the MAP weights of a softmax over each example's choices, with a Gaussian prior centered on `prior`."""
    if not len(labels):
        return prior
    std = features[choice_mask].std(0) + 1e-3
    scaled_features, scaled_prior = features / std, prior * std
    observed_features = example_weights @ scaled_features[np.arange(len(labels)), labels]

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.where(choice_mask, scaled_features @ weights, MASKED_SCORE)
        log_partition = logsumexp(logits, axis=1)
        probabilities = np.exp(logits - log_partition[:, None])
        expected_features = np.tensordot(example_weights[:, None] * probabilities, scaled_features)
        prior_gradient = PRIOR_STRENGTH * (weights - scaled_prior)
        penalty = prior_gradient @ (weights - scaled_prior) / 2
        loss = example_weights @ log_partition - observed_features @ weights + penalty
        return loss, expected_features - observed_features + prior_gradient

    from scipy.optimize import minimize  # Imported lazily: it takes 0.5 s, and searches do not need it.

    return minimize(compute_loss_and_gradient, scaled_prior, jac=True, method="L-BFGS-B").x / std


def _flatten_weights(weights: FusionWeights, *groups: str) -> Float[np.ndarray, " feature"]:
    return np.array([weights[group][name] for group in groups for name in PRIOR_WEIGHTS[group]])


def _unflatten_weights(vector: np.ndarray, *groups: str) -> FusionWeights:
    values = iter(vector.round(4).tolist())
    return {group: {name: next(values) for name in PRIOR_WEIGHTS[group]} for group in groups}
