"""The tensor names that llama.cpp gives a meaning to, whatever the architecture."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")

OUTPUT = "output.weight"
TOKEN_EMBEDDING = "token_embd.weight"
EMBEDDINGS = (TOKEN_EMBEDDING, "per_layer_token_embd.weight")
# The global scale of a weight, and that of its input.
SCALE_SUFFIXES = (".scale", ".input_scale")
KV_SCALE_SUFFIXES = (".k_scale", ".v_scale")
# llama.cpp takes these projections either as one tensor, or apart. The rows of the parts follow each other.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}

_LAYER_PREFIX = re.compile(r"blk\.(\d{1,9})\.")


def is_embedding(name: str) -> bool:
    """Whether llama.cpp looks rows up in this tensor. An MTP layer may have an embedding of its own."""
    return name in EMBEDDINGS or name.endswith(".nextn.embed_tokens.weight")


def layer_of(name: str) -> int | None:
    """The number in `blk.N.`; None for a tensor outside the layers."""
    match = _LAYER_PREFIX.match(name)
    return int(match[1]) if match else None


def without_layer(name: str) -> str:
    """`blk.3.attn_q.weight` becomes `attn_q.weight`."""
    match = _LAYER_PREFIX.match(name)
    return name[match.end() :] if match else name


def in_other_layouts(weight: str) -> list[str]:
    """The weights that it is a part of where projections are fused, and its own parts. All of them have its input."""
    layer, module = layer_of(weight), without_layer(weight).removesuffix(".weight")
    wholes = [whole for whole, parts in FUSED.items() if module in parts]
    return [] if layer is None else [f"blk.{layer}.{other}.weight" for other in (*wholes, *FUSED.get(module, ()))]


def scale_name(weight: str, suffix: str = ".scale") -> str:
    """The name of the tensor that holds a weight's global scale, or with another suffix its input's."""
    return weight.removesuffix(".weight") + suffix


def is_refused_scale(name: str) -> bool:
    """Whether llama.cpp has no place for this scale, even where it applies the weight's global scale."""
    return name.endswith("ffn_gate_up_exps.input_scale")


def renumbered(by_name: Mapping[str, T], pruned: Collection[int]) -> dict[str, T]:
    """The entries for the tensors that stay when layers are pruned, under their new names."""
    return {new: item for name, item in by_name.items() if (new := name_after_pruning(name, pruned))}


def name_after_pruning(name: str, pruned: Collection[int]) -> str | None:
    """None if its layer is among the `pruned`."""
    layer = layer_of(name)
    if layer is None:
        return name
    return None if layer in pruned else f"blk.{layer - sum(each < layer for each in pruned)}.{without_layer(name)}"
