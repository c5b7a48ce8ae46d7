"""What a file asks of the llama.cpp that runs it."""

from collections.abc import Iterable

from ..container import types
from ..container.types import GgmlType
from ..container.values import Metadata
from ..planning.plan import KV_SCALE_SUFFIXES
from .precision import PREC_A4_KEY

_OLD = "b9222 (May 2026)"
_OLD_APPLIES_SCALES = {"llama", "qwen3", "qwen3moe"}


def architecture_of(metadata: Metadata) -> str | None:
    value = metadata.get("general.architecture")
    return str(value.decode()) if value else None


def requirements(metadata: Metadata, tensors: Iterable[tuple[str, GgmlType]]) -> list[str]:
    """The reasons why the file needs a recent llama.cpp; none if it does not."""
    kinds = dict(tensors)
    architecture = architecture_of(metadata)
    reasons = []
    if types.F8_E4M3 in kinds.values():
        reasons.append(f"FP8 weights: {_OLD} does not load them; hf2gguf --fp8-as-q8 avoids them")
    if any(name.endswith(KV_SCALE_SUFFIXES) for name in kinds):
        reasons.append(f"KV-cache scales: {_OLD} does not load them; hf2gguf --fp8-as-q8 drops them")
    if types.NVFP4 in kinds.values():
        if architecture in _OLD_APPLIES_SCALES or not any(name.endswith(".scale") for name in kinds):
            reasons.append(f"NVFP4 weights: {_OLD} is the oldest build known to run them")
        else:
            reasons.append(
                f"NVFP4 weights on {architecture}: {_OLD} may load the file, ignore its scales and give garbage; "
                "hf2gguf --requantize avoids them"
            )
    if _has_irregular_layers(metadata):
        reasons.append(f"full attention in other layers than its interval gives: {_OLD} does not load that")
    if PREC_A4_KEY in metadata:
        reasons.append("activation precision tags: older builds ignore them, and use 4-bit activations on Blackwell")
    return reasons


def _has_irregular_layers(metadata: Metadata) -> bool:
    keys = (f"{architecture_of(metadata)}.{key}" for key in ("attention.recurrent_layers", "full_attention_interval"))
    listed, interval = (metadata[key].decode() if key in metadata else None for key in keys)
    if not isinstance(listed, list) or not isinstance(interval, int) or interval < 1:
        return False
    # The last may be an MTP layer, which the interval does not cover.
    count = metadata.get(f"{architecture_of(metadata)}.nextn_predict_layers")
    return any(it != bool((at + 1) % interval) for at, it in enumerate(listed[: -1 if count else None]))
