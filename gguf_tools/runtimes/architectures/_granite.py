"""What the records of Granite's architectures share."""

from ..architecture import Hyperparameters

_ROPE_SWITCH = "rope.scaling.finetuned"


def without_unused_granite_keys(keys: Hyperparameters) -> None:
    """Remove RoPE's keys if it is switched off, and Mamba's if every layer attends."""
    kv_heads = keys["attention.head_count_kv"]
    has_mamba = 0 in kv_heads if isinstance(kv_heads, list) else kv_heads == 0
    for key in list(keys):
        is_unused_rope = key.startswith("rope.") and key != _ROPE_SWITCH and not keys[_ROPE_SWITCH]
        if is_unused_rope or (key.startswith("ssm.") and not has_mamba):
            del keys[key]
