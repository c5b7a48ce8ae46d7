"""How llama.cpp understands the keys of an encoder's classifier."""

from .architecture import Hyperparameters

_NO_POOLING, _RANK = 0, 4  # values of `pooling_type`


def ranking_is_optional(keys: Hyperparameters) -> None:
    """A cross-encoder need not say that it ranks: `--reranking` does, and llama.cpp's converter leaves it to that."""
    if keys["pooling_type"] == _RANK:
        keys["pooling_type"] = _NO_POOLING
