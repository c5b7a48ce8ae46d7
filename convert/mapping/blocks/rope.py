"""Rotary position embeddings: from either generation of config keys to llama.cpp's keys and tensors."""

import math
from enum import Flag, auto
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import AliasChoices, Field

from gguf_tools.common.arrays import Indices
from gguf_tools.common.errors import Error, nearest
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import constant

from ...checkpoint.fields import Count, Length, Positive
from ..builder import Model
from ..config import Decoder

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class Rope(Document):
    rope_type: str | None = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Annotated[Positive, Field(gt=1)]
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 1.0
    original_max_position_embeddings: Length
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: Annotated[float, Field(ge=0, lt=1e9)] = 0.0
    mscale_all_dim: Annotated[float, Field(ge=0, lt=1e9)] = 0.0
    long_factor: list[Positive] = []
    short_factor: list[Positive] = []
    llama_4_scaling_beta: Annotated[float, Field(ge=0, lt=1e9)] = 0.0
    mrope_section: Annotated[list[Count], Field(max_length=4)] | None = None

    def dimensions(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)


def rope_of(config: Decoder, *, sliding_theta: float | None = None) -> Rope:
    """The precedence among the keys is transformers'. With `sliding_theta`, its default, that of the sliding layers."""
    given = config.rope_parameters or {}
    if sliding_theta:
        own = given.get("sliding_attention")
    else:
        by_kind = "full_attention" in given or "sliding_attention" in given
        own = config.rope_scaling or (given.get("full_attention") if by_kind else given)
    layers: list[dict[str, Any]] = [
        {
            "rope_theta": sliding_theta or config.rope_theta,
            "partial_rotary_factor": config.partial_rotary_factor,
            "original_max_position_embeddings": config.max_position_embeddings,
        },
        own if isinstance(own, dict) else {},
        {"original_max_position_embeddings": config.original_max_position_embeddings},
    ]
    merged = {key: value for layer in layers for key, value in layer.items() if value is not None}
    rope = validated(Rope, merged, "config.json's RoPE settings")
    if rope.rope_type in ("su", "yarn") and rope.long_factor:  # Phi-3's first names for it
        rope.rope_type = "longrope"
    if rope.rope_type not in _TYPES:
        raise Error(
            f"The RoPE type '{rope.rope_type!s:.80}' is not supported; the nearest is "
            f"'{nearest(str(rope.rope_type), _TYPES)}'. Correct config.json if it is wrong."
        )
    if rope.factor is None and rope.rope_type in ("yarn", "longrope"):
        rope.factor = config.max_position_embeddings / rope.original_max_position_embeddings
    return rope


class Runs(Flag):
    """What an architecture's RoPE can do in llama.cpp, beyond linear scaling and YaRN."""

    PLAIN = 0
    PARTIAL = auto()  # rotate part of a head
    TABLE = auto()  # load a table of divisors
    LONG_ROPE = auto()
    # The family's own releases ask for a YaRN ramp that llama.cpp only comes close to, so it warns and goes on.
    NEAR_RAMP = auto()


def add_rope(model: Model, rope: Rope, head_size: int, runs: Runs = Runs.PLAIN) -> None:
    dimensions = rope.dimensions(head_size)
    model.require(
        Runs.PARTIAL in runs or dimensions == head_size, f"partial_rotary_factor {rope.partial_rotary_factor}"
    )
    model.require(dimensions and dimensions % 2 == 0, f"RoPE over {dimensions} dimensions")
    model.set({"rope.dimension_count": dimensions, "rope.freq_base": rope.rope_theta})
    if rope.rope_type == "dynamic":
        model.warnings.append("llama.cpp has no dynamic RoPE scaling, so the model is right only up to its own length.")
    elif rope.rope_type == "linear":
        model.set({"rope.scaling.type": "linear", "rope.scaling.factor": _needed(rope, "factor")})
    elif rope.rope_type == "llama3":
        model.require(Runs.TABLE in runs, "Llama 3's RoPE scaling")
        low, high = _needed(rope, "low_freq_factor"), _needed(rope, "high_freq_factor")
        _add_divisors(model, rope, (_turns(rope, dimensions) - low) / max(high - low, 1e-30))
    elif rope.rope_type == "yarn":
        _add_yarn(model, rope, dimensions, runs)
    elif rope.rope_type != "default":
        model.require(rope.rope_type == "longrope" and Runs.LONG_ROPE in runs, f"the RoPE type {rope.rope_type}")
        _add_long_rope(model, rope, dimensions)


def _add_long_rope(model: Model, rope: Rope, dimensions: int) -> None:
    original = rope.original_max_position_embeddings
    for name, factors in (("long", rope.long_factor), ("short", rope.short_factor)):
        model.require(
            len(factors) == dimensions // 2, f"{len(factors)} {name}_factor values for {dimensions // 2} pairs"
        )
        model.root.put(f"rope_factors_{name}.weight", constant("the RoPE settings", factors))
    gain = rope.attention_factor or math.sqrt(1 + math.log(max(_needed(rope, "factor"), 1), max(original, 2)))
    model.set({"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain})


def _add_yarn(model: Model, rope: Rope, dimensions: int, runs: Runs) -> None:
    factor = _needed(rope, "factor")
    gain = yarn_gain(factor)
    if rope.mscale and rope.mscale_all_dim:
        gain = yarn_gain(factor, rope.mscale) / yarn_gain(factor, rope.mscale_all_dim)
    gain = rope.attention_factor or gain
    ramp = _ramp(rope, dimensions)
    is_usual = ramp == _ramp(rope.model_copy(update={"beta_fast": 32, "beta_slow": 1, "truncate": True}), dimensions)
    if is_usual or Runs.NEAR_RAMP in runs:
        if not is_usual:
            model.warnings.append(
                "llama.cpp's YaRN takes no beta_fast, beta_slow or truncate, so a few RoPE frequencies differ from "
                "the model's. Any converter's file has this limit."
            )
        model.set(
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": rope.original_max_position_embeddings,
            }
        )
        gain /= yarn_gain(factor)  # the runtime applies this much by itself
    else:  # the runtime's ramp is fixed
        model.require(Runs.TABLE in runs, "YaRN with other beta_fast, beta_slow or truncate than the defaults")
        _add_divisors(model, rope, 1 - (np.arange(dimensions // 2) - ramp[0]) / max(ramp[1] - ramp[0], 0.001))
    if not math.isclose(gain, 1, rel_tol=1e-6):
        model.set({"rope.scaling.attn_factor": gain})


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _ramp(rope: Rope, dimensions: int) -> tuple[float, float]:
    """The pairs between which YaRN blends the original frequencies into the stretched ones."""
    first, last = (
        dimensions / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, dimensions - 1)


def _turns(rope: Rope, dimensions: int) -> np.ndarray:
    """How often each pair turns within the original context."""
    frequencies = rope.rope_theta ** (-np.arange(0, dimensions, 2) / dimensions)
    return frequencies * rope.original_max_position_embeddings / (2 * math.pi)


def _add_divisors(model: Model, rope: Rope, unstretched: np.ndarray) -> None:
    share = np.clip(unstretched, 0, 1)
    divisors = 1 / (share + (1 - share) / _needed(rope, "factor"))
    model.root.put("rope_freqs.weight", constant("the RoPE settings", divisors))


def _needed(rope: Rope, key: str) -> float:
    value: float | None = getattr(rope, key)
    if value is None:
        raise Error(f"config.json's RoPE type '{rope.rope_type}' needs {key}. Correct it.")
    return value


@lru_cache(maxsize=8)
def paired_order(heads: int, head_size: int) -> Indices:
    """transformers rotates element i with i + half; llama.cpp's Llama-style models rotate neighbours."""
    return np.arange(heads * head_size).reshape(heads, 2, head_size // 2).swapaxes(1, 2).reshape(-1)
