"""How llama.cpp reads a LoRA adapter, and which weights it applies one to.

Its loader takes a pair for any tensor of the base. But only a matmul that the graph builds with `build_lora_mm` adds
the pair's product, so the others are missed with no message.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

from ..container.values import Metadata
from ..tensors.names import OUTPUT, without_layer
from .architectures import architecture_named

T = TypeVar("T")

TYPE_KEY = "adapter.type"
ALPHA_KEY = "adapter.lora.alpha"
INVOCATION_KEY = "adapter.alora.invocation_tokens"
A_SUFFIX, B_SUFFIX = ".lora_a", ".lora_b"
SKIPPED_SUFFIX = "_norm.weight"  # the loader passes over such a tensor
NORMALIZE_THE_EMBEDDING = ("muse-glimmer", "muse-spark")  # they do so with its update already added

# All patterns are for a whole name, without its layer and without `.weight`.
_MISSED_EVERYWHERE = (
    # Norms, convolutions and tables
    r".*norm|.*conv(1d\w*)?|position_embd|token_types|per_layer_token_embd|\w+_ape|ffn_gate_tid2eid"
    r"|(enc|dec)\.blk\.\d+\.attn_rel_b|attn_rel_bias|\w+_(clip|query)"
    # Latent attention's expansion, and hyper-connections
    r"|attn_(kv_a_mqa|kv_b|k_b|v_b)|(hc_attn|hc_ffn|output_hc)_fn"
    # Gemma's projections between layers and streams
    r"|per_layer_model_proj|altup_(proj|unembd_proj|router)"
    # The low-rank gates of RWKV and of Kimi's delta attention
    r"|time_mix_(first|(decay_w|w|a|v|g)[12])|ssm_(f_a|f_b|g|g_a|g_b)"
    # What follows the pooling
    r"|cls|cls\.output|dense_[23]"
)
_LATENT = r"output|attn_(q|q_a|q_b)|indexer\.(attn_k|attn_q_b|proj)"
_DELTA = rf"{_LATENT}|attn_(k|v|qkv|output)|ssm_beta"
_KIMI_K3 = rf"{_DELTA}|attn_gate|ffn_(gate|up|down)(_shexp)?|ffn_gate_inp|ffn_routed_(up|down)"
_MISSED = {
    "deepseek2": _LATENT,
    "deepseek2-ocr": r"output",
    "deepseek32": _LATENT,
    "deepseek4": r"output|attn_output_a",
    "dots3note": _LATENT,
    # It multiplies each expert's output by a gain, but adds the update after that.
    "gemma4": r"ffn_down_exps",
    "glm-dsa": _LATENT,
    "glm5-next": rf"{_DELTA}|indexer_compressor_gate",
    "hy_v4": rf"{_LATENT}|attn_gate",
    "kimi-k3": _KIMI_K3,
    "kimi-k31": _KIMI_K3,
    "kimi-linear": _DELTA,  # only the layers with latent attention apply an update of attn_output
    "minicpm3": r"attn_(q_a|q_b)",
    "mistral-large4": _LATENT,
    "mistral4": _LATENT,
    "nemotron_h_moe": r"ffn_latent_(up|down)",
}


def is_adapter(metadata: Metadata) -> bool:
    """Whether a file says that it is an adapter."""
    kind = metadata.get("general.type")
    return kind is not None and kind.decode() == "adapter"


def is_factor(name: str) -> bool:
    """Whether a tensor is the A or the B of a weight."""
    return name.endswith((A_SUFFIX, B_SUFFIX))


def pairs_of(tensors: Mapping[str, T]) -> dict[str, tuple[T, T]]:
    """A and B by the name of their weight, where there are both."""
    weights = [name.removesuffix(A_SUFFIX) for name in tensors if name.endswith(A_SUFFIX)]
    return {it: (tensors[it + A_SUFFIX], tensors[it + B_SUFFIX]) for it in weights if it + B_SUFFIX in tensors}


def strength(alpha: float, rank: int) -> float:
    """What llama.cpp multiplies B times A by. To it, an alpha of zero means that there is none."""
    return alpha / rank if alpha else 1.0


def is_applied(architecture: str, weight: str) -> bool:
    """Whether llama.cpp computes with an update of this weight as if it had been added to it."""
    if not weight.endswith(".weight"):
        return False
    module = without_layer(weight).removesuffix(".weight")
    patterns = filter(None, (_MISSED_EVERYWHERE, _MISSED.get(architecture)))
    return not any(re.fullmatch(pattern, module) for pattern in patterns)


def needs_own_head(architecture: str) -> bool:
    """Whether an update of the embedding needs a base with an `output.weight`.

    A tied head has the embedding's name, so llama.cpp applies the same pair to it, and aborts on its shape.
    """
    return is_applied(architecture, OUTPUT) and not architecture_named(architecture).is_encoder
