"""Linear softmax classifiers on whitened features, with two solvers.

`fit_classifier` suits many classes with few examples each: it starts at the class means and refines them with
minibatch Adam. `fit_softmax_regression` solves a problem with few classes to convergence, with L-BFGS.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import csr_array

# This fraction of the mean eigenvalue is added to each eigenvalue, so that noise directions are not amplified.
WHITENING_SHRINKAGE = 0.7
# With one example per class the within-class covariance is zero, so this much of the total covariance is added.
TOTAL_COVARIANCE_WEIGHT = 0.05
# The feature mean is shrunk to this norm, relative to the centered features. It substitutes for a bias term.
MAX_MEAN_NORM = 0.3

BATCH_SIZE, MIN_STEPS, NUM_EPOCHS, LEARNING_RATE, DROPOUT_RATE = 2048, 60, 3, 3e-3, 0.4
# Refinement costs examples x classes. Above this many classes the means are used as is, to keep the time linear.
MAX_REFINED_CLASSES = 2**15
MAX_WHITENING_EXAMPLES = 2**17
LBFGS_ITERATIONS = 100


def l2_normalize(x: Float[np.ndarray, "*batch dim"]) -> Float[np.ndarray, "*batch dim"]:
    return (x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)).astype(np.float32, copy=False)


def make_membership_matrix(labels: Int[np.ndarray, " example"], num_classes: int) -> csr_array:
    """Return the sparse [class, example] matrix whose product with the features sums them by class."""
    size = len(labels)
    return csr_array((np.ones(size, np.float32), (labels, np.arange(size))), shape=(num_classes, size))


def fit_classifier(
    x: Float[np.ndarray, "example dim"], labels: Int[np.ndarray, " example"], num_classes: int
) -> tuple[Float[np.ndarray, "class dim"], Float[np.ndarray, "dim dim"]]:
    """Return (class_weights, projection). Class scores are `l2_normalize(x @ projection) @ class_weights.T`."""
    class_weights = np.zeros((num_classes, x.shape[1]), np.float32)
    if not num_classes:
        return class_weights, np.eye(x.shape[1], dtype=np.float32)
    projection = fit_whitening(x[-MAX_WHITENING_EXAMPLES:], labels[-MAX_WHITENING_EXAMPLES:])
    features = l2_normalize(x @ projection)
    return fit_class_weights(features, labels, class_weights, get_logit_scale(num_classes)), projection


def fit_whitening(
    x: Float[np.ndarray, "example dim"], labels: Int[np.ndarray, " example"]
) -> Float[np.ndarray, "dim dim"]:
    """Return a projection that makes the within-class covariance isotropic and the mean norm about 1."""
    _, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    mean = x.mean(0, dtype=np.float64).astype(np.float32)
    centered = x - mean
    class_sums = make_membership_matrix(labels, len(class_sizes)) @ centered
    deviations = centered - (class_sums / class_sizes[:, None].astype(np.float32))[labels]
    scatter = deviations.T @ deviations + TOTAL_COVARIANCE_WEIGHT * centered.T @ centered
    eigenvalues, eigenvectors = np.linalg.eigh(np.float64(scatter))
    if eigenvalues[-1] <= 0:  # All examples are equal.
        return np.eye(len(mean), dtype=np.float32) / np.maximum(np.linalg.norm(mean), 1e-12)
    whitening = eigenvectors / np.sqrt(eigenvalues + WHITENING_SHRINKAGE * eigenvalues.mean()) @ eigenvectors.T
    whitening /= np.linalg.norm(centered @ whitening.astype(np.float32), axis=1).mean()
    mean_direction = l2_normalize(mean @ whitening)
    excess = 1 - MAX_MEAN_NORM / np.maximum(np.linalg.norm(mean @ whitening), MAX_MEAN_NORM)
    return (whitening - excess * np.outer(whitening @ mean_direction, mean_direction)).astype(np.float32)


def get_logit_scale(num_classes: int) -> float:
    """Return the factor that converts a cosine similarity to a logit."""
    return max(2 * math.log(num_classes), 8)


def fit_class_weights(
    x: Float[np.ndarray, "example dim"],
    labels: Int[np.ndarray, " example"],
    initial_weights: Float[np.ndarray, "class dim"],
    scale: float,
    allowed: Bool[np.ndarray, "example class"] | None = None,
) -> Float[np.ndarray, "class dim"]:
    """Fit class weights such that `scale * x @ class_weights.T` predicts the labels of the unit vectors `x`.

    A class whose initial weights are zero starts at its mean. A class without examples keeps its initial weights.
    """
    means = l2_normalize(make_membership_matrix(labels, len(initial_weights)) @ x)
    has_examples = np.bincount(labels, minlength=len(initial_weights)) > 0
    class_weights = np.where(initial_weights.any(1, keepdims=True), initial_weights, means)
    if len(class_weights) > MAX_REFINED_CLASSES:
        return class_weights
    class_mask = class_weights.any(1, keepdims=True).T if allowed is None else allowed
    steps = max(MIN_STEPS, NUM_EPOCHS * len(x) // BATCH_SIZE)
    refined_weights = np.asarray(_train_class_weights(x, labels, class_mask, class_weights, scale, steps))
    return np.where(has_examples[:, None], refined_weights, class_weights)


@partial(jax.jit, static_argnames="steps")
def _train_class_weights(x: Array, labels: Array, allowed: Array, weights: Array, scale: float, steps: int) -> Array:
    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0, steps))

    def compute_loss(class_weights: Array, key: Array) -> Array:
        batch_key, dropout_key = jax.random.split(key)
        indices = jax.random.choice(batch_key, len(x), (min(BATCH_SIZE, len(x)),), replace=False)
        keep_mask = jax.random.bernoulli(dropout_key, 1 - DROPOUT_RATE, (len(indices), x.shape[1]))
        features = x[indices] * keep_mask / (1 - DROPOUT_RATE)
        logits = jnp.where(allowed[indices % len(allowed)], scale * features @ class_weights.T, -1e30)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()

    def train_step(carry: tuple, key: Array) -> tuple[tuple, None]:
        class_weights, state = carry
        updates, state = optimizer.update(jax.grad(compute_loss)(class_weights, key), state)
        return (class_weights + updates, state), None

    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(train_step, (weights, optimizer.init(weights)), keys)[0][0]


@jax.jit
def fit_softmax_regression(
    states: Float[Array, "example hidden"],
    labels: Int[Array, " example"],
    offsets: Float[Array, "example class"],
    l2_penalty: float,
) -> Float[Array, "class hidden"]:
    """Return the weights that minimize the penalized cross-entropy of the logits `offsets + states @ weights.T`."""
    with jax.default_matmul_precision("highest"):
        # The states are not centered: there is no bias term, and their large mean acts as one.
        eigenvalues, eigenvectors = jnp.linalg.eigh(states.T @ states / len(states))
        # Shrinkage by the mean variance keeps whitening from amplifying noise.
        shrinkage = states.var(0).mean() + 1e-6 * eigenvalues[-1]
        whitening = eigenvectors * jax.lax.rsqrt(eigenvalues + shrinkage)
        features = states @ whitening

        def compute_loss(weights: Array) -> Array:
            logprobs = jax.nn.log_softmax(offsets + features @ weights.T)
            cross_entropy = -jnp.take_along_axis(logprobs, labels[:, None], axis=1).sum()
            return (cross_entropy + l2_penalty / 2 * jnp.square(weights).sum()) / len(states)

        solver = optax.lbfgs()

        def run_iteration(_: Array, carry: tuple) -> tuple:
            weights, state = carry
            value, grad = optax.value_and_grad_from_state(compute_loss)(weights, state=state)
            update, state = solver.update(grad, state, weights, value=value, grad=grad, value_fn=compute_loss)
            return weights + update, state

        zeros = jnp.zeros((offsets.shape[1], states.shape[1]))
        return jax.lax.fori_loop(0, LBFGS_ITERATIONS, run_iteration, (zeros, solver.init(zeros)))[0] @ whitening.T
