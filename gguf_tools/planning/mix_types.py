"""The type that llama-quantize gives each tensor in a mix, before any fallback."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ..common.errors import Error
from ..container import types
from ..container.types import Q3_K, Q4_1, Q4_K, Q5_1, Q5_K, Q6_K, Q8_0, GgmlType
from ..container.values import Metadata
from ..runtimes.requirements import architecture_of
from ..runtimes.targets import Target

EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
OUTPUT = "output.weight"
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d+)\.")
_DEPTH_OF_70B = {"llama": 80, "qwen2": 80, "olmo": 80, "deci": 80, "jais2": 68}


@dataclass(frozen=True)
class _Model:
    architecture: str
    layers: int
    experts: int
    queries_per_key: int
    has_importance: bool

    @property
    def is_70b(self) -> bool:
        is_65b = self.architecture == "llama" and (self.queries_per_key == 1 or self.experts == 8)
        return _DEPTH_OF_70B.get(self.architecture) == self.layers and not is_65b


def is_embedding(name: str) -> bool:
    return name in EMBEDDINGS or name.endswith(".nextn.embed_tokens.weight")


def mix_types(
    target: Target, metadata: Metadata, shapes: Mapping[str, tuple[int, ...]], *, has_importance: bool, pure: bool
) -> dict[str, GgmlType]:
    """`shapes` holds the matmul weights and the embeddings."""
    model = _model_of(metadata, target, has_importance)
    names = sorted(
        (name for name in shapes if name != "per_layer_model_proj.weight"), key=lambda it: (_layer_of(it), it)
    )
    if pure or not target.type.is_quantized:
        return dict.fromkeys(names, target.type)
    values = {name: place for place, name in enumerate(filter(_VALUES.search, names))}
    downs = {name: place for place, name in enumerate(name for name in names if "ffn_down" in name)}
    chosen = {}
    for name in names:
        kind = None
        if target.name == "MXFP4_MOE":
            kind = types.MXFP4 if re.search("_(ch)?exps", name) else Q8_0
        elif name == OUTPUT or (name in EMBEDDINGS and OUTPUT not in shapes):
            is_misfit = shapes[name][-1] % target.type.block
            kind = Q8_0 if is_misfit or model.architecture == "falcon" or target.type == Q8_0 else Q6_K
        elif name in values:
            kind = _for_values(target, model, values[name], len(values))
        elif name in downs:
            kind = _for_down(target.name, model, _layer_of(name) if model.experts > 1 else downs[name])
        elif name.endswith("attn_output.weight"):
            kind = _for_attention_output(target.name, model)
        elif name.endswith("attn_k.weight") and model.experts == 8:
            kind = Q8_0
        chosen[name] = kind or target.type
    return chosen


def _model_of(metadata: Metadata, target: Target, has_importance: bool) -> _Model:
    architecture = architecture_of(metadata)

    def number(key: str) -> int:
        value = metadata[name].decode() if (name := f"{architecture}.{key}") in metadata else 0
        first = value[0] if isinstance(value, list) and value else value
        return first if isinstance(first, int) else 0

    if not architecture or not number("block_count"):
        raise Error(
            f"{target.name} is a mix, and mixes are for llama.cpp's models, which have a block_count. "
            f"Use the plain type {target.type.name.lower()}."
        )
    heads = number("attention.head_count")
    keys = number("attention.head_count_kv") if f"{architecture}.attention.head_count_kv" in metadata else heads
    return _Model(architecture, number("block_count"), number("expert_count"), keys and heads // keys, has_importance)


def _layer_of(name: str) -> int:
    match = _LAYER.match(name)
    return int(match[1][:9]) if match else -1


def _is_favoured(place: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return place < count // 8 or place >= 7 * count // 8 or (place - count // 8) % 3 == 2


def _for_values(target: Target, model: _Model, place: int, count: int) -> GgmlType:
    is_grouped, favoured = model.queries_per_key >= 4, Q6_K if _is_favoured(place, count) else None
    by_mix = {
        "Q2_K": Q4_K if is_grouped else Q3_K,
        "Q2_K_S": Q4_K if is_grouped else None,
        "Q3_K_M": Q5_K if place < 2 else Q4_K,
        "Q3_K_L": Q5_K,
        "Q4_K_S": Q5_K if place < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), favoured),
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), Q5_K if is_grouped else None),
    }
    kind = by_mix.get(target.name) or target.type
    return Q8_0 if model.experts == 8 else Q5_K if model.is_70b and kind in (Q3_K, Q4_K) else kind


def _for_down(mix: str, model: _Model, layer: int) -> GgmlType | None:
    first_eighth, first_sixteenth = layer < model.layers // 8, layer < model.layers // 16
    favoured = _is_favoured(layer, model.layers)
    by_mix = {
        "Q2_K": Q3_K,
        "Q2_K_S": Q4_K if first_eighth else None,
        "Q3_K_M": Q5_K if first_sixteenth else Q4_K,
        "Q3_K_L": Q5_K,
        "Q4_K_S": Q5_K if first_eighth else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), Q6_K if favoured else None),
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), Q5_K if first_eighth and not model.has_importance else None),
        **({"Q4_0": Q4_1, "Q5_0": Q5_1} if first_eighth and model.has_importance else {}),
    }
    if model.architecture == "falcon":
        by_mix |= {
            "Q3_K_M": Q5_K if first_sixteenth else Q4_K if favoured else None,
            "Q3_K_L": Q4_K,
            "Q4_K_S": None,
            "Q4_K_M": Q6_K if first_sixteenth else Q5_K if favoured else None,
        }
    return by_mix.get(mix)


def _for_attention_output(mix: str, model: _Model) -> GgmlType | None:
    if model.architecture == "falcon":
        return Q4_K if mix == "Q3_K_L" else None
    if model.experts == 8:
        return Q5_K if mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS") else None
    return {"Q2_K": Q3_K, "Q3_K_M": Q4_K, "Q3_K_L": Q5_K}.get(mix)
