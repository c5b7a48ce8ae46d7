"""From llama.cpp's keys and tensors for RoPE to transformers' settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gguf_tools.tensors.sources import Source

from ..mapping.blocks.rope import yarn_gain
from .stated import largest

_LLAMA3_CONTEXT = 8192  # any length will do, since the other settings count turns within it
_NEVER_TURNS = 1e20  # a pair whose frequency is divided by so much is not rotated


def rope_settings(keys: Mapping[str, Any], tensors: Mapping[str, Source], *, by_kind: bool) -> dict[str, Any]:
    """The settings of this RoPE: once for all layers, or `by_kind` for the full ones and the sliding ones."""
    if "rope.freq_base" not in keys:
        return {}
    dimensions, head_size = largest(keys.get("rope.dimension_count")), largest(keys.get("attention.key_length"))
    rope = {"rope_type": "default", "rope_theta": keys["rope.freq_base"]} | _scaling(keys, tensors)
    if dimensions and head_size and "attention.key_length_mla" not in keys:
        rope.setdefault("partial_rotary_factor", _share(dimensions, head_size))
    if isinstance(sections := keys.get("rope.dimension_sections"), list):
        rope["mrope_section"] = sections[:3]
    # Phi-3 has the original length outside the parameters, where it overrules theirs.
    beside = {key: rope[key] for key in ("original_max_position_embeddings",) if key in rope}
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", rope["rope_theta"])}
    if "rope.dimension_count_swa" in keys:
        size = keys.get("attention.key_length_swa", head_size)
        sliding["partial_rotary_factor"] = _share(keys["rope.dimension_count_swa"], size)
    return beside | {"rope_parameters": {"full_attention": rope, "sliding_attention": sliding} if by_kind else rope}


def _share(dimensions: int, head_size: int) -> float:
    """The rotated share of a head, such that rounding down gives the dimensions back."""
    share = dimensions / head_size
    return share if int(share * head_size) == dimensions else float(np.nextafter(share, 1))


def _scaling(keys: Mapping[str, Any], tensors: Mapping[str, Source]) -> dict[str, Any]:
    kind, factor, gain = (keys[f"rope.scaling.{key}"] for key in ("type", "factor", "attn_factor"))
    original = keys.get("rope.scaling.original_context_length", keys.get("context_length"))
    if "rope_freqs.weight" in tensors:
        divisors = _values(tensors["rope_freqs.weight"])
        if max(divisors) < _NEVER_TURNS:
            return _llama3(divisors, keys["rope.freq_base"])
        return {"rope_type": "proportional", "partial_rotary_factor": _share(divisors.count(1), len(divisors))}
    if tensors.keys() >= {"rope_factors_long.weight", "rope_factors_short.weight"}:
        factors = {f"{name}_factor": _values(tensors[f"rope_factors_{name}.weight"]) for name in ("long", "short")}
        return {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": gain,
        } | factors
    if kind != "yarn":
        return {"rope_type": "linear", "factor": factor} if factor != 1 else {}
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    yarn |= {beta: keys[key] for beta in ("beta_fast", "beta_slow") if (key := f"rope.scaling.yarn_{beta}") in keys}
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        yarn |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    elif gain != 1:
        yarn["attention_factor"] = gain * yarn_gain(factor)
    if temperature := keys["attention.temperature_scale"]:
        yarn["llama_4_scaling_beta"] = temperature
    return yarn


def _llama3(divisors: list[float], theta: float) -> dict[str, Any]:
    """The settings that give these divisors of the frequencies, if any do.

    The share of its frequency that a pair keeps rises from 0 to 1 in a straight line with the pair's turns.
    """
    factor, pairs = max(divisors), len(divisors)
    if factor <= 1 or min(divisors) <= 0 or pairs < 2:
        return {}
    turns = theta ** (-np.arange(pairs) / pairs) * _LLAMA3_CONTEXT / (2 * np.pi)
    shares = (factor / np.array(divisors) - 1) / (factor - 1)
    stretched = np.flatnonzero(shares < 1 - 1e-6)
    first, last = stretched[0], max(np.flatnonzero(shares > 1e-6), default=0)
    if last > first:
        width = (turns[first] - turns[last]) / (shares[first] - shares[last])
    else:  # any line that is steep enough to miss the neighbours
        width = turns[first] * (1 - theta ** (-1 / pairs))
    low = turns[first] - shares[first] * width
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": float(low),
        "high_freq_factor": float(low + width),
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }


def _values(source: Source) -> list[float]:
    values: list[float] = source.floats(0, source.rows).ravel().tolist()
    return values
