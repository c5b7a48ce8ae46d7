"""Find the text model's settings in the config of a multimodal checkpoint."""

from typing import Any

_OUTER_KEYS_THAT_WIN = ("architectures", "eos_token_id", "tie_word_embeddings")
_OUTER_KEYS_THAT_FILL_IN = ("bos_token_id", "pad_token_id", "tie_word_embeddings")


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a multimodal checkpoint's text model, with what only the outer one says."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    overrides = {key: config[key] for key in _OUTER_KEYS_THAT_WIN if config.get(key)}
    fallbacks = {key: config[key] for key in _OUTER_KEYS_THAT_FILL_IN if key in config}
    return fallbacks | inner | overrides
