"""Compare a runtime's embeddings, or its ranking, with the source's.

It may be as far from the source as our own llama.cpp is on the same text, and by one rounding further.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from gguf import PoolingType

from gguf_tools.common.arrays import Floats

from ..differences import Mismatch
from ..measures import score_error
from ..vocabulary import UNUSUAL_TEXTS
from .inputs import QUERY
from .prompts import known_causes
from .session import Differs, NotShown, Session

logger = logging.getLogger(__name__)

# The source is run as llama.cpp runs it in these respects, so the comparison cannot vouch for them.
_NOT_COMPARED = ("token-types", "input-template", "default-prompt", "prompt-pooling", "truncate-dim")


@dataclass(frozen=True)
class Outputs:
    """What the source and our own llama.cpp give, by text: pooled states, or a document's score."""

    source: Mapping[str, Floats]
    verified: Mapping[str, Floats]
    rounding: float  # the relative error that it alone explains
    most: float  # the error that the file may have in our own llama.cpp; beyond that it is broken, and no excuse
    declared: Sequence[Mismatch]  # the major differences of any file of the source

    def check_embeddings(self, session: Session) -> None:
        """Only directions count, since runtimes normalize."""
        self._require_texts()
        wrong = {}
        for text, expected in self.source.items():
            found = session.embedding(text)
            if found.shape != expected.shape:
                shapes = f"the shape {list(found.shape)}, and the source's {list(expected.shape)}"
                raise Differs(f"The embedding of {text[:60]!r} has {shapes}.")
            error = _distance(expected, found)
            limit = self._limit(_distance(expected, self.verified[text]))
            logger.info("The embedding of %.30r is off by %.3g, and the limit is %.3g", text, error, limit)
            if not error <= limit:
                wrong[text] = 1 - error**2 / 2
        if wrong:
            ordinary = [text for text in wrong if text not in UNUSUAL_TEXTS]
            worst = min(ordinary or wrong, key=wrong.__getitem__)
            text = (
                f"{len(wrong)} of {len(self.source)} embeddings are not the source's: that of {worst[:60]!r} has a "
                f"cosine of {wrong[worst]:.3f} with it."
            )
            raise Differs(" ".join([text, *known_causes(session, "embedding")]), is_minor=not ordinary)
        self._admit_declared()

    def check_ranking(self, session: Session) -> None:
        """Scores this near leave the order as it is, but for near-ties."""
        self._require_texts()
        expected, verified = (np.array([it[text][0] for text in self.source]) for it in (self.source, self.verified))
        error = score_error(expected, session.scores(QUERY, list(self.source)))
        limit = self._limit(score_error(expected, verified))
        logger.info("The scores' error is %.3g, and the limit %.3g", error, limit)
        if not error <= limit:
            raise Differs(f"The scores' error is {error:.3g}, over {limit:.3g}.")
        self._admit_declared()

    def _limit(self, verified_error: float) -> float:
        return min(self.most, verified_error) + self.rounding

    def _require_texts(self) -> None:
        if not self.source:
            raise NotShown("No test text both fits the context and has the source's tokens.")

    def _admit_declared(self) -> None:
        for each in self.declared:
            if each.names[0] in _NOT_COMPARED:
                raise Differs(f"It is as in the source, but for {each.names[0]}.", each.names)


def pooled(states: Floats, pooling: int | None) -> Floats:
    """One row, as sentence-transformers pools; or with no pooling, all."""
    if pooling == PoolingType.MEAN:
        return np.asarray(states.mean(axis=0, keepdims=True))
    return states[:1] if pooling == PoolingType.CLS else states[-1:] if pooling == PoolingType.LAST else states


def _distance(expected: Floats, found: Floats) -> float:
    """Between the two, each at a length of 1."""
    if found.shape != expected.shape:
        return np.inf
    with np.errstate(invalid="ignore"):
        return float(np.linalg.norm(found / np.linalg.norm(found) - expected / np.linalg.norm(expected)))
