"""How far one next-token distribution is from another."""

import numpy as np

from gguf_tools.common.arrays import Floats


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
    return np.asarray(shifted)


def token_measures(expected: Floats, found: Floats, window: list[int]) -> Floats:
    """For each token but the last: the KL divergence, whether the best guesses agree, and the added surprise."""
    expected, gap = expected[:-1], expected[:-1] - found[:-1]
    divergence = (np.exp(expected) * gap).sum(axis=1, dtype=np.float64)
    agrees = expected.argmax(axis=1) == found[:-1].argmax(axis=1)
    return np.stack([np.maximum(divergence, 0), agrees, gap[np.arange(len(gap)), window[1:]]], axis=1).astype(
        np.float32
    )
