"""Rotary position embeddings: from either generation of config keys to llama.cpp's keys and tensors."""

import math
from enum import Flag, auto
from typing import Annotated, Any

import numpy as np
from gguf import RopeScalingType
from pydantic import AliasChoices, Field

from gguf_tools.common.diagnostics import Diagnostic, major_difference, minor_difference
from gguf_tools.common.errors import Error, nearest
from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import constant

from ...checkpoint.fields import Count, Length, Positive
from ..builder import Model
from ..config import Decoder, all_but_every

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_SHORT_PROMPT = 512  # tokens


class Rope(Document):
    """The RoPE settings of one kind of layer, under the names of transformers' `rope_parameters`."""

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
        """How many of a head's dimensions are rotated."""
        return int(head_size * self.partial_rotary_factor)


def rope_of(config: Decoder, *, sliding_theta: float | None = None) -> Rope:
    """Gather the RoPE settings from a config, with transformers' precedence. Raises `Error` if they are invalid.

    With `sliding_theta`, give the settings of the sliding layers, whose theta defaults to it.
    """
    defaults = {
        "rope_theta": sliding_theta or config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    stated = stated_parameters(config, is_sliding=bool(sliding_theta))
    overrides = {"original_max_position_embeddings": config.original_max_position_embeddings}
    merged = _without_none(defaults) | _without_none(stated) | _without_none(overrides)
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


def stated_parameters(config: Decoder, *, is_sliding: bool = False) -> dict[str, Any]:
    """What `rope_parameters` and the older `rope_scaling` say of one kind of layer.

    As in transformers, `rope_scaling` replaces a single set of parameters. Where there is a set for each kind of
    layer, it only updates that of the full layers.
    """
    parameters = config.rope_parameters or {}
    is_by_kind = "full_attention" in parameters or "sliding_attention" in parameters
    if not is_by_kind:
        return {} if is_sliding else config.rope_scaling or parameters
    own = parameters.get("sliding_attention" if is_sliding else "full_attention")
    stated = own if isinstance(own, dict) else {}
    return stated if is_sliding else stated | (config.rope_scaling or {})


def _without_none(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


class RopeSupport(Flag):
    """What an architecture's RoPE can do in llama.cpp, beyond linear scaling and YaRN."""

    BASIC = 0
    PARTIAL = auto()  # rotate part of a head
    FREQ_FACTORS = auto()  # divide the frequencies by the tensor `rope_freqs`
    LONG_ROPE = auto()
    # The family's own releases ask for a YaRN ramp that llama.cpp lacks, so that is a difference and no refusal.
    APPROXIMATE_YARN = auto()
    YARN_BETAS = auto()  # read beta_fast and beta_slow from the file


def add_rope(model: Model, rope: Rope, head_size: int, support: RopeSupport = RopeSupport.BASIC) -> None:
    """Write RoPE's keys and any tensors of factors. Settings that need more than `support` are refused."""
    dimensions = rope.dimensions(head_size)
    if dimensions != head_size:
        model.require(RopeSupport.PARTIAL in support, f"partial_rotary_factor {rope.partial_rotary_factor}")
    model.require(dimensions > 0 and dimensions % 2 == 0, f"RoPE over {dimensions} dimensions")
    model.set({"rope.dimension_count": dimensions, "rope.freq_base": rope.rope_theta})
    if rope.rope_type == "dynamic":
        text = "llama.cpp has no dynamic RoPE scaling, so the model is right only up to its own length."
        model.warnings.append(minor_difference("dynamic-rope", "rope_scaling", text))
    elif rope.rope_type == "linear":
        model.set({"rope.scaling.type": RopeScalingType.LINEAR.value, "rope.scaling.factor": _needed(rope, "factor")})
    elif rope.rope_type == "llama3":
        model.require(RopeSupport.FREQ_FACTORS in support, "Llama 3's RoPE scaling")
        low, high = _needed(rope, "low_freq_factor"), _needed(rope, "high_freq_factor")
        unstretched = (_turns(rope, dimensions) - low) / max(high - low, 1e-30)
        _add_freq_factors(model, rope, unstretched)
    elif rope.rope_type == "yarn":
        _add_yarn(model, rope, dimensions, support)
    elif rope.rope_type == "longrope" and RopeSupport.LONG_ROPE in support:
        _add_long_rope(model, rope, dimensions)
    elif rope.rope_type != "default":
        model.require(False, f"the RoPE type {rope.rope_type}")


def set_sliding_theta(model: Model, sliding: Rope) -> None:
    """Write the theta of the sliding layers, in which llama.cpp has only plain RoPE."""
    is_plain = sliding.rope_type == "default" and sliding.partial_rotary_factor == 1
    model.require(is_plain, "scaled RoPE in sliding layers")
    model.set({"rope.freq_base_swa": sliding.rope_theta})


def require_no_rope_in_every_fourth(model: Model, layers: int, has_rope: list[bool] | None, interval: int) -> None:
    """Refuse any other layers without RoPE, whether the config lists them or gives their `interval`."""
    stated = has_rope or all_but_every(interval, layers)
    model.require(stated[:layers] == all_but_every(4, layers), "other layers without RoPE than every fourth")


def _add_long_rope(model: Model, rope: Rope, dimensions: int) -> None:
    original = rope.original_max_position_embeddings
    pairs = dimensions // 2
    for name, factors in (("long", rope.long_factor), ("short", rope.short_factor)):
        model.require(len(factors) == pairs, f"{len(factors)} {name}_factor values for {pairs} pairs")
        model.root.put(f"rope_factors_{name}.weight", constant("the RoPE settings", factors))
    stretch = max(_needed(rope, "factor"), 1)
    gain = rope.attention_factor or math.sqrt(1 + math.log(stretch, max(original, 2)))
    model.set({"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain})


def _add_yarn(model: Model, rope: Rope, dimensions: int, support: RopeSupport) -> None:
    factor = _needed(rope, "factor")
    gain = yarn_gain(factor)
    if rope.mscale and rope.mscale_all_dim:
        gain = yarn_gain(factor, rope.mscale) / yarn_gain(factor, rope.mscale_all_dim)
    gain = rope.attention_factor or gain

    ramp = _ramp(rope, dimensions)
    as_llama_cpp_runs_it = rope.model_copy(update={"truncate": True})
    if RopeSupport.YARN_BETAS in support:
        model.set({"rope.scaling.yarn_beta_fast": rope.beta_fast, "rope.scaling.yarn_beta_slow": rope.beta_slow})
    else:
        as_llama_cpp_runs_it = as_llama_cpp_runs_it.model_copy(update={"beta_fast": 32, "beta_slow": 1})
    is_usual = ramp == _ramp(as_llama_cpp_runs_it, dimensions)
    if is_usual or RopeSupport.APPROXIMATE_YARN in support:
        if not is_usual:
            model.warnings.append(_ramp_difference(rope, as_llama_cpp_runs_it, dimensions))
        model.set(
            {
                "rope.scaling.type": RopeScalingType.YARN.value,
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": rope.original_max_position_embeddings,
            }
        )
        gain /= yarn_gain(factor)  # the runtime applies this much by itself
    else:  # the runtime's ramp is fixed, so the model's own goes into a tensor
        feature = "YaRN with other beta_fast, beta_slow or truncate than the defaults"
        model.require(RopeSupport.FREQ_FACTORS in support, feature)
        _add_freq_factors(model, rope, 1 - _stretched_shares(rope, dimensions))
    if not math.isclose(gain, 1, rel_tol=1e-6):
        model.set({"rope.scaling.attn_factor": gain})


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """What YaRN multiplies Q and K by when it stretches the context by `factor`: the paper's mscale."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _ramp(rope: Rope, dimensions: int) -> tuple[float, float]:
    """The pairs between which YaRN blends the original frequencies into the stretched ones."""
    first = _pair_that_turns(rope.beta_fast, rope, dimensions)
    last = _pair_that_turns(rope.beta_slow, rope, dimensions)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, dimensions - 1)


def _stretched_shares(rope: Rope, dimensions: int) -> np.ndarray:
    """How much of each pair's frequency YaRN stretches."""
    first, last = _ramp(rope, dimensions)
    return np.clip((np.arange(dimensions // 2) - first) / max(last - first, 0.001), 0, 1)


def _ramp_difference(rope: Rope, in_llama_cpp: Rope, dimensions: int) -> Diagnostic:
    """The size of the difference is how far a pair's angle drifts from the model's, over a short prompt."""
    shares = np.abs(_stretched_shares(rope, dimensions) - _stretched_shares(in_llama_cpp, dimensions))
    frequencies = rope.rope_theta ** (-np.arange(0, dimensions, 2) / dimensions)
    drift = _SHORT_PROMPT * float((shares * frequencies).max()) * abs(1 - 1 / _needed(rope, "factor"))
    text = (
        "llama.cpp reads no beta_fast, beta_slow or truncate for this architecture's YaRN, so RoPE's angles drift "
        f"from the model's by up to {drift:.2g} radians in {_SHORT_PROMPT} tokens."
    )
    if _ramp(rope.model_copy(update={"truncate": True}), dimensions) == _ramp(in_llama_cpp, dimensions):
        return minor_difference("yarn-ramp", "truncate", text)  # each end of the ramp is off by less than one pair
    remedy = f"Run it with --yarn-beta-fast {rope.beta_fast:g} --yarn-beta-slow {rope.beta_slow:g}."
    return major_difference("yarn-ramp", "beta_fast", f"{text} {remedy}")


def _pair_that_turns(turns: float, rope: Rope, dimensions: int) -> float:
    """The index, as a fraction, of the pair that turns so often within the original context."""
    inverse_frequency = rope.original_max_position_embeddings / (2 * math.pi * turns)
    return dimensions / 2 * math.log(inverse_frequency, rope.rope_theta)


def _turns(rope: Rope, dimensions: int) -> np.ndarray:
    """How often each pair turns within the original context."""
    frequencies = rope.rope_theta ** (-np.arange(0, dimensions, 2) / dimensions)
    return frequencies * rope.original_max_position_embeddings / (2 * math.pi)


def _add_freq_factors(model: Model, rope: Rope, unstretched: np.ndarray) -> None:
    """`unstretched` is how much of its own frequency each pair keeps; the rest is stretched by the factor."""
    share = np.clip(unstretched, 0, 1)
    divisors = 1 / (share + (1 - share) / _needed(rope, "factor"))
    model.root.put("rope_freqs.weight", constant("the RoPE settings", divisors))


def _needed(rope: Rope, key: str) -> float:
    value: float | None = getattr(rope, key)
    if value is None:
        raise Error(f"config.json's RoPE type '{rope.rope_type}' needs {key}. Correct it.")
    return value
