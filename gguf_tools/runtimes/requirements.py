"""What a file asks of the llama.cpp that runs it."""

from collections.abc import Iterable

from ..container import types
from ..container.types import GgmlType
from ..container.values import Metadata
from ..tensors.names import KV_SCALE_SUFFIXES
from .architectures import architecture_name, architecture_of, hyperparameter
from .precision import PREC_A4_KEY

_OLD = "b9222 (May 2026)"


def requirements(metadata: Metadata, tensors: Iterable[tuple[str, GgmlType]]) -> list[str]:
    """The reasons why a file with these keys, tensor names and types needs a recent llama.cpp; none if it does not."""
    kinds = dict(tensors)
    reasons = []
    if types.F8_E4M3 in kinds.values():
        reasons.append(f"FP8 weights: {_OLD} does not load them; hf2gguf --fp8-as-q8 avoids them")
    if any(name.endswith(KV_SCALE_SUFFIXES) for name in kinds):
        reasons.append(f"KV-cache scales: {_OLD} does not load them; hf2gguf --fp8-as-q8 drops them")
    if types.NVFP4 in kinds.values():
        has_scales = any(name.endswith(".scale") for name in kinds)
        if has_scales and not architecture_of(metadata).old_builds_apply_scales:
            reasons.append(
                f"NVFP4 weights on {architecture_name(metadata)}: {_OLD} may load the file, ignore its scales and "
                "give garbage; hf2gguf --requantize avoids them"
            )
        else:
            reasons.append(f"NVFP4 weights: {_OLD} is the oldest build known to run them")
    if _has_irregular_layers(metadata):
        reasons.append(f"full attention in other layers than its interval gives: {_OLD} does not load that")
    if architecture_name(metadata) == "deepseek2" and hyperparameter(metadata, "nextn_predict_layers"):
        reasons.append(f"MTP layers on deepseek2: {_OLD} does not load them; hf2gguf --no-mtp leaves them out")
    if PREC_A4_KEY in metadata:
        reasons.append("activation precision tags: older builds ignore them, and use 4-bit activations on Blackwell")
    return reasons


def _has_irregular_layers(metadata: Metadata) -> bool:
    """Older builds know only the interval between layers with full attention, and not the list of layers."""
    is_recurrent = hyperparameter(metadata, "attention.recurrent_layers")
    interval = hyperparameter(metadata, "full_attention_interval")
    if not isinstance(is_recurrent, list) or not isinstance(interval, int) or interval < 1:
        return False
    if hyperparameter(metadata, "nextn_predict_layers") is not None:
        is_recurrent = is_recurrent[:-1]  # the interval does not cover the MTP layer
    by_interval = [(layer + 1) % interval != 0 for layer in range(len(is_recurrent))]
    return is_recurrent != by_interval
