"""How far one next-token distribution is from another."""

import numpy as np

from gguf_tools.common.arrays import Floats


def log_softmax(logits: Floats) -> Floats:
    """Log-probabilities from logits, with a row for each token."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    return np.asarray(shifted)


def token_measures(expected: Floats, found: Floats, following: list[int]) -> Floats:
    """Compare two models' log-probabilities on some tokens, given the tokens that come next.

    Gives a row for each token that has one, with three columns: the KL divergence, 1 if both pick the same next
    token, and how much more cross-entropy `found` has on the token that does come next.
    """
    expected, found = expected[: len(following)], found[: len(following)]
    log_ratios = expected - found
    divergence = (np.exp(expected) * log_ratios).sum(axis=1, dtype=np.float64)
    agrees = expected.argmax(axis=1) == found.argmax(axis=1)
    added_loss = log_ratios[np.arange(len(log_ratios)), np.array(following, np.intp)]
    return np.stack([np.maximum(divergence, 0), agrees, added_loss], axis=1).astype(np.float32)


def state_measures(expected: Floats, found: Floats) -> Floats:
    """Compare two encoders' states. Gives a row for each token: the squared error, and the expected squared norm."""
    squared_errors = ((found - expected) ** 2).sum(axis=1)
    squared_norms = (expected**2).sum(axis=1)
    return np.stack([squared_errors, squared_norms], axis=1)


def score_error(expected: Floats, found: Floats) -> float:
    """The RMS error of a classifier's scores, relative to their own RMS where that is over 1."""
    size = max(float(np.sqrt(np.mean(expected**2))), 1.0)
    return float(np.sqrt(np.mean((found - expected) ** 2))) / size
