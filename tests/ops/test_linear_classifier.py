import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from jaxmem.ops import linear_classifier
from jaxmem.ops.linear_classifier import fit_class_weights, fit_classifier, l2_normalize


@pytest.mark.parametrize("max_refined", [0, 100])
def test_accuracy_under_anisotropic_noise_matches_lda(max_refined, monkeypatch):
    monkeypatch.setattr(linear_classifier, "MAX_REFINED_CLASSES", max_refined)
    rng = np.random.default_rng(0)
    labels, noise = np.tile(np.arange(20), 30), np.where(np.arange(64) < 2, 8.0, 1.5)
    x = np.float32(5 + rng.normal(size=(20, 64))[labels] + noise * rng.normal(size=(600, 64)))
    class_weights, projection = fit_classifier(x[:300], labels[:300], 20)
    accuracy = ((x[300:] @ projection @ class_weights.T).argmax(1) == labels[300:]).mean()
    reference = LinearDiscriminantAnalysis().fit(x[:300], labels[:300]).score(x[300:], labels[300:])
    means = np.stack([x[:300][labels[:300] == k].mean(0) for k in range(20)])
    unwhitened = (np.linalg.norm(x[300:, None] - means, axis=2).argmin(1) == labels[300:]).mean()
    assert unwhitened + 0.05 < reference - 0.02 < accuracy


@pytest.mark.parametrize("x", [np.eye(3), np.ones((3, 3)), np.zeros((3, 3)), np.ones((1, 3))])
def test_degenerate_examples_give_finite_weights(x):
    class_weights, projection = fit_classifier(np.float32(x), np.arange(len(x)), len(x))
    assert np.isfinite(class_weights).all() and np.isfinite(projection).all()


def test_class_without_examples_keeps_initial_weights():
    x = l2_normalize(np.random.default_rng(0).normal(size=(6, 4)))
    initial_weights = np.vstack([np.zeros((2, 4), np.float32), x[:1]])
    class_weights = fit_class_weights(x, np.array([0, 1] * 3), initial_weights, 8.0)
    assert class_weights[2].tolist() == initial_weights[2].tolist() and class_weights[:2].any(1).all()
