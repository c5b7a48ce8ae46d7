"""What llama.cpp needs of a file of one architecture. The records are in `architectures/`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ..tensors.names import OUTPUT, layer_of, without_layer
from .mixes import Mix

# llama.cpp's loader looks for a `.scale` beside these weights of a layer, and beside the output head. It refuses a
# file that has one anywhere else.
_SCALES_LOADED = re.compile(
    r"(attn_(q|k|v|output|qkv|gate)"
    r"|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"|ssm_(in|out|alpha|beta)"
    r"|nextn\.(eh_proj|shared_head_head))\.weight"
)
_KEYS_OF_EVERY_MODEL = ("block_count", "context_length", "embedding_length")


# By key, without the architecture's name in front.
Hyperparameters: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class SlidingLayers:
    """Which layers have a sliding window if the file does not list them: all but one of every `period`."""

    period: int
    full_layer_is_first: bool = False

    def slides(self, layer: int, period: int) -> bool:
        """Whether a layer slides, under a period that the file may give."""
        full_layer = 0 if self.full_layer_is_first else period - 1
        return period == 0 or layer % period != full_layer


def one_epsilon(keys: Hyperparameters) -> None:
    """For an architecture whose RMS norms take the other norms' epsilon, if the file gives them none."""
    keys.setdefault("attention.layer_norm_rms_epsilon", keys.get("attention.layer_norm_epsilon"))


def _as_they_are(_keys: Hyperparameters) -> None:
    pass


def _unchanged(mix: Mix) -> Mix:
    return mix


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The facts about one of llama.cpp's architectures. Each default is safe for one that we know nothing of."""

    # Keys under the architecture's name that it does not load without, beyond those that every model needs.
    own_keys: tuple[str, ...] = ()
    keys_without_prefix: tuple[str, ...] = ()  # hyperparameters that do not begin with the architecture's name
    # Its own defaults for keys that a file may leave out. `hyperparameters.py` has those that all share.
    key_defaults: Mapping[str, Any] = field(default_factory=dict)
    sliding_layers: SlidingLayers | None = None
    # Rewrites, in place, keys that mean the same as others do, or that it never uses.
    adjust_keys: Callable[[Hyperparameters], None] = _as_they_are
    extends: str | None = None  # the architecture that it computes the same as, if it is given only that one's keys
    # Whether its graph multiplies by the scales that the loader reads, as logits from NVFP4 weights have shown.
    applies_scales: bool = False
    # The exceptions, named without their layer: the scale is loaded, and then never used.
    ignores_scales_of: tuple[str, ...] = ()
    # Weights whose scale it loads by code of its own, and applies.
    also_scales: tuple[str, ...] = ()
    # Its matmul weights that `profiles/llama.cpp.json` does not list, named without their layer.
    own_matmuls: tuple[str, ...] = ()
    # Whether the oldest build that we test applies the scales too.
    old_builds_apply_scales: bool = False
    # Whether it computes the same from `attn_qkv` and `ffn_gate_up_exps` as from their parts, as logits have shown.
    takes_fused_qkv: bool = False
    takes_fused_experts: bool = False
    takes_hadamard: bool = False  # it rotates the inputs of the weights that `prism.hadamard.*` names
    gives_layer_inputs: bool = False  # which an EAGLE-3 or a DFlash draft model reads
    runs_mtp: bool = False  # it drafts with MTP layers, in the model's file or in one of their own
    has_uniform_layers: bool = False  # every layer holds the same weights
    may_have_empty_layers: bool = False
    has_no_rope: bool = False  # so the rows of Q and K may share any order
    needs_flash_attention: bool = False  # without it, its sparse attention sees every token
    is_encoder: bool = False  # it gives embeddings, not logits
    # llama-quantize gives V more bits in what it takes for a 70B model, and goes by the depth.
    layers_of_70b: int | None = None
    counts_loop_passes: bool = False  # the mixes take each further pass through a looped layer for one more layer
    adjust_mix: Callable[[Mix], Mix] = _unchanged

    @property
    def required_keys(self) -> tuple[str, ...]:
        """All the keys under the architecture's name that llama.cpp does not load a model without."""
        return _KEYS_OF_EVERY_MODEL + self.own_keys

    def applies_scale(self, weight: str) -> bool:
        """Whether llama.cpp is known to multiply this weight by its `.scale`. If not, the scale must be folded in."""
        return self.applies_scales and not self.mishandles_scale(weight)

    def mishandles_scale(self, weight: str) -> bool:
        """Whether llama.cpp is known to refuse or to ignore a `.scale` beside this weight."""
        name = without_layer(weight)
        is_loaded = weight == OUTPUT or (layer_of(weight) is not None and _SCALES_LOADED.fullmatch(name))
        return not (is_loaded or name in self.also_scales) or name in self.ignores_scales_of
