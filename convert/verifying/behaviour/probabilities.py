"""Compare a runtime's probabilities of the next token with the source's.

Roots of small divergences add as distances do. So a runtime may be as far from the source as our own llama.cpp is, with
the same file on the same tokens, and by one rounding further. That holds a coarse file as tightly as a fine one.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.arrays import Floats

from .pieces import Pieces
from .session import Differs, NotShown, Prediction, Session

logger = logging.getLogger(__name__)

_POSITIONS, _LONGEST_STEP = 16, 8
_LEAST_SHARE = 1e-6  # of the tokens that a runtime does not list, since the sum of the others is rounded


@dataclass(frozen=True)
class SamplePrefix:
    """The start of the sample, and what the source predicts after it."""

    tokens: list[int]
    text: str | None  # one that gives those tokens, if any does
    expected: Floats  # log-probabilities
    verified: float  # the divergence of our own llama.cpp there


def prefix_lengths(tokens: int) -> range:
    """Each prefix extends the one before, so a runtime's cache makes all as cheap as the last."""
    step = min(max((tokens - 2) // _POSITIONS, 1), _LONGEST_STEP)
    return range(step, max(tokens - 1, 2), step)[:_POSITIONS]


def check_probabilities(prefixes: Sequence[SamplePrefix], floor: float, pieces: Pieces, session: Session) -> None:
    """`floor` is the divergence that rounding alone explains."""
    found, verified, reason = [], [], None
    for prefix in prefixes:
        try:
            found.append(least_divergence(prefix.expected, session.predict(prefix.text, prefix.tokens), pieces))
            verified.append(prefix.verified)
        except NotShown as error:
            reason = error
    if reason and not found:
        raise reason
    mean, limit = float(np.mean(found)), (math.sqrt(np.mean(verified)) + math.sqrt(floor)) ** 2
    logger.info("Its KL divergence at %d tokens is %.3g, and the limit %.3g", len(found), mean, limit)
    if math.isnan(mean):
        raise Differs("Its probabilities are NaN.")
    if mean > limit:
        raise Differs(f"The next tokens' KL divergence from the source is {mean:.3g}, over the limit of {limit:.3g}.")


def least_divergence(expected: Floats, found: Prediction, pieces: Pieces) -> float:
    """The KL divergence that the likeliest tokens prove. Taking the others as one can only lower it.

    A token that is not listed is no likelier than the last that is, which proves more if the source favours it.
    """
    source = np.exp(expected, dtype=np.float64)
    listed = {token: value for token, value in found.log_probabilities if token is not None and token < len(source)}
    last = min(value for _, value in found.log_probabilities)
    nameable = np.fromiter((token for token in pieces.ids.values() if token < len(source)), np.intp)
    missed = {int(token): last for token in nameable[expected[nameable] > last] if token not in listed}
    others = max(1 - np.exp(list(listed.values())).sum(), _LEAST_SHARE)

    def divergence(cells: dict[int, float]) -> float:
        tokens = list(cells)
        rest = max(1 - source[tokens].sum(), _LEAST_SHARE)
        return float(
            source[tokens] @ (expected[tokens] - np.array(list(cells.values()))) + rest * np.log(rest / others)
        )

    return float(np.max([divergence(listed), divergence(listed | missed), 0]))
