"""How far one next-token distribution is from another, and how far it may be."""

import numpy as np

from gguf_tools.arrays import Floats

# Rounding alone: llama.cpp holds activations in 16 bits, or in 8 where a weight is quantized.
_FLOOR, _FLOOR_IF_QUANTIZED = 0.004, 0.02
# Near-ties between experts go either way under any rounding.
_EXPERTS_FACTOR = 3
# Divergence for each unit of squared relative weight error. SmolLM2-135M, as frail as models come, gives about 30.
_PER_SQUARED_ERROR = 100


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


def default_limit(squared_error: float, *, is_quantized: bool, has_experts: bool) -> float:
    floor = (_FLOOR_IF_QUANTIZED if is_quantized else _FLOOR) * (_EXPERTS_FACTOR if has_experts else 1)
    return floor + _PER_SQUARED_ERROR * squared_error
