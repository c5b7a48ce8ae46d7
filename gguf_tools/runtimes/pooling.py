"""How llama.cpp makes one embedding of a text's tokens."""

from ..container.values import Metadata
from .architectures import architecture_of, hyperparameter

KEY = "pooling_type"  # under the architecture's name
TYPES = {"none": 0, "mean": 1, "cls": 2, "last": 3}
RANK = 4
NO_POOLING = "no-pooling"  # the code of the warning that gives the choice
CHOICE = (
    'Choose --pooling mean, cls or last (in a recipe: pooling = "mean"), which gguf-edit takes too. '
    "sentence-transformers takes mean for an encoder, and last for a decoder."
)


def is_unpooled(metadata: Metadata) -> bool:
    """Whether the model gives embeddings, but one for each token. Only the key tells that a decoder has no head."""
    stated = hyperparameter(metadata, KEY)
    return architecture_of(metadata).is_encoder if stated is None else bool(stated == TYPES["none"])
