import numpy as np
import pytest

from jaxmem.evaluate.metrics import compute_abstention_metrics
from jaxmem.ops.vector_tables import INVALID_INDEX
from jaxmem.retrieval.fusion import PRIOR_WEIGHTS, SIGNAL_NAMES, Candidates, ScoreFusion


def make_candidates(query_count, seed):
    """Generate Gaussian signals in which `dense` and `head` are shifted for the correct candidate."""
    rng = np.random.default_rng(seed)
    signals = rng.normal(size=(query_count, 12, len(SIGNAL_NAMES)))
    is_correct = np.arange(12) == rng.integers(12, size=(query_count, 1))
    for name, margin in (("dense", 1.0), ("head", 2.5)):
        signals[..., SIGNAL_NAMES.index(name)] += margin * is_correct
    flat_indices = np.argsort(rng.random((query_count, 500)))[:, :12]
    return Candidates(flat_indices, signals, np.ones_like(is_correct), np.full(query_count, 5)), is_correct


@pytest.fixture(scope="module")
def fitted_fusion():
    return ScoreFusion().fit_weights(*make_candidates(4000, 0), unanswerable_fraction=0.2)


def test_fit_recovers_likelihood_ratios(fitted_fusion):
    zero_weights = dict.fromkeys(SIGNAL_NAMES, 0)
    assert fitted_fusion.weights["practised"] == pytest.approx(zero_weights | {"dense": 1, "head": 2.5}, abs=0.15)
    # A new entry has no `head`, whose log-likelihood ratio is 2.5 x - 2.5 ** 2 / 2.
    assert fitted_fusion.weights["new"] == pytest.approx(
        {"dense": 1, "words": 0, "reranker": 0, "constant": 2.5**2 / 2}, abs=0.3
    )


def test_fit_is_calibrated_with_unanswerable_queries(fitted_fusion):
    candidates, is_correct = make_candidates(4000, 1)

    def compute_calibration_error(fusion):
        probabilities, masked_probabilities = (
            np.exp(fusion(candidates)),
            np.exp(fusion(candidates.mask_candidates(is_correct))),
        )
        assert (probabilities.sum(1) <= 1 + 1e-9).all() and not masked_probabilities[is_correct].any()
        is_top_correct = is_correct[np.arange(4000), probabilities.argmax(1)]
        return compute_abstention_metrics(probabilities.max(1), is_top_correct, masked_probabilities.max(1), 0.2)[
            "calibration_error"
        ]

    assert compute_calibration_error(fitted_fusion) < 0.03 < 0.15 < compute_calibration_error(ScoreFusion())


def test_ranking_keeps_prior_without_correct_candidates():
    candidates, is_correct = make_candidates(5, 0)
    fusion = ScoreFusion().fit_weights(candidates, np.zeros_like(is_correct), 0.2)
    assert fusion.weights["practised"] == PRIOR_WEIGHTS["practised"]
    assert (
        fusion(candidates._replace(flat_indices=np.full_like(candidates.flat_indices, INVALID_INDEX))) == -np.inf
    ).all()
