"""Set the pooling that `--pooling` gives."""

from ..common.diagnostics import Diagnostic, note
from ..common.errors import Error
from ..container.values import Metadata, natural
from ..runtimes import pooling
from ..runtimes.architectures import architecture_name, architecture_of, hyperparameter


def set_pooling(metadata: Metadata, name: str) -> list[Diagnostic]:
    """Change `metadata` in place, and give warnings. Raises `Error` if the model has no embeddings to pool."""
    architecture, before = architecture_of(metadata), hyperparameter(metadata, pooling.KEY)
    if hyperparameter(metadata, "embedding_length") is None or not architecture.gives_embeddings:
        raise Error("llama.cpp takes no embeddings of a text from this file. Leave out --pooling.")
    if before == pooling.RANK:
        raise Error("The model scores texts, and with another pooling it would give no scores. Leave out --pooling.")
    key = f"{architecture_name(metadata)}.{pooling.KEY}"
    metadata[key] = natural(pooling.TYPES[name])
    if before is None and not architecture.is_encoder:
        return [
            note("pooled-decoder", key, "With a pooling, Ollama takes the model for an embedder, and will not chat.")
        ]
    if own := next((it for it, number in pooling.TYPES.items() if before and number == before and it != name), None):
        return [note("pooling-changed", key, f"The model's own pooling is {own}, so {name} gives other embeddings.")]
    return []
