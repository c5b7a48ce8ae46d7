"""What llama.cpp needs of a file of one architecture. The records are in `architectures/`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from ..tensors.names import OUTPUT, layer_of, without_layer
from .builds import NOV_2026, OLDEST, LlamaBuild
from .mixes import Mix

# llama.cpp's loader looks for a `.scale` beside these weights of a layer, and beside the output head. It refuses a
# file that has one anywhere else.
_SCALES_LOADED = re.compile(
    r"(attn_(q|k|v|output|qkv|gate)"
    r"|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"|ssm_(in|out|alpha|beta)"
    r"|nextn\.(eh_proj|shared_head_head))\.weight"
)
KEYS_OF_EVERY_MODEL = ("block_count", "context_length", "embedding_length")
RMS_EPSILON, NORM_EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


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


def _as_they_are(_keys: Hyperparameters) -> None:
    pass


def _unchanged(mix: Mix) -> Mix:
    return mix


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The facts about one of llama.cpp's architectures. Each default is safe for one that we know nothing of."""

    is_recorded: bool = True  # false for the defaults that stand in for a missing record

    # The earliest of our builds that...
    since: LlamaBuild = OLDEST  # knows the architecture's name
    shapes_since: LlamaBuild = OLDEST  # expects the shapes that we write
    scales_since: LlamaBuild = NOV_2026  # applies NVFP4's scales, if it `applies_scales` at all
    fused_qkv_since: LlamaBuild = OLDEST  # neither refuses `attn_qkv` in an attention layer nor crashes on it
    mtp_layers_since: LlamaBuild = OLDEST  # loads a file that has MTP layers

    # Keys under the architecture's name that it does not load without, beyond those that every model needs.
    own_keys: tuple[str, ...] = ()
    keys_without_prefix: tuple[str, ...] = ()  # hyperparameters that do not begin with the architecture's name
    # Its own defaults for keys that a file may leave out. `hyperparameters.py` has those that all share.
    key_defaults: Mapping[str, Any] = field(default_factory=dict)
    unread_keys: tuple[str, ...] = ()  # converters write these, and they change nothing that it computes
    sliding_layers: SlidingLayers | None = None
    # Rewrites, in place, keys that mean the same as others do, or that only some of its models use.
    adjust_keys: Callable[[Hyperparameters], None] = _as_they_are
    extends: str | None = None  # the architecture that it computes the same as, if it is given only that one's keys
    needs_whole_rope: bool = False  # it refuses a `rope.dimension_count` other than the size of a head
    takes_one_expert_for_none: bool = False  # so `expert_used_count` may then be anything
    takes_mscales_as_equal: bool = False  # it takes YaRN's mscale to equal mscale_all_dim, where others take it for 1
    deepstack_key: str | None = None  # it counts or lists the further embeddings that an image token brings

    # Whether its graph multiplies by the scales that the loader reads, as logits from NVFP4 weights have shown.
    applies_scales: bool = False
    # The exceptions, named without their layer: the scale is loaded, and then never used.
    ignores_scales_of: tuple[str, ...] = ()
    # Weights whose scale it loads by code of its own, and applies.
    also_scales: tuple[str, ...] = ()
    # Its matmul weights that `profiles/llama.cpp.json` does not list, named without their layer.
    own_matmuls: tuple[str, ...] = ()
    # A pattern for the modules whose LoRA it loads and never applies, beyond those that `adapters.py` has for all.
    ignores_lora_of: str = ""
    normalizes_embedding: bool = False  # with a LoRA's update already added
    # Whether it computes the same from `attn_qkv` and `ffn_gate_up_exps` as from their parts, as logits have shown.
    takes_fused_qkv: bool = False
    takes_fused_experts: bool = False
    takes_hadamard: bool = False  # it rotates the inputs of the weights that `prism.hadamard.*` names
    takes_rotated_mtp_embedding: bool = False  # its MTP head, too, turns a Hadamard-folded embedding back

    gives_layer_inputs: bool = False  # which an EAGLE-3 or a DFlash draft model reads
    borrows_from_target: bool = False  # a draft model that takes its target's embedding and head, if it lacks its own
    runs_mtp: bool = False  # it drafts with MTP layers, in the model's file or in one of their own
    is_encoder: bool = False  # it gives embeddings, not logits
    gives_embeddings: bool = True  # not where it takes them to be as wide as all its residual streams together
    has_reranker_head: bool = False  # though a decoder, it scores a text with `cls.output`
    # The Dense modules of sentence-transformers that it runs: one of any size, or two that lead back to its width.
    dense_modules: int = 0

    has_uniform_layers: bool = False  # every layer holds the same weights
    may_have_empty_layers: bool = False
    has_no_rope: bool = False  # so the rows of Q and K may share any order
    needs_flash_attention: bool = False  # without it, its sparse attention sees every token
    no_rope_period: int | None = None  # the last of every so many layers has no RoPE, and no key can say otherwise
    no_rope_needs_window: bool = False  # with a sliding window of 0, every layer has RoPE after all
    special_depths: tuple[int, ...] = ()  # at these it takes another attention scale, window or position encoding
    depths_without_q_lora: tuple[int, ...] = ()  # at these it ignores `q_lora_rank`, which it requires at any other

    # llama-quantize gives V more bits in what it takes for a 70B model, and goes by the depth.
    layers_of_70b: int | None = None
    has_70b_lookalikes: bool = False  # a model of that depth is none if it has 8 experts, or no grouped queries
    counts_loop_passes: bool = False  # the mixes take each further pass through a looped layer for one more layer
    adjust_mix: Callable[[Mix], Mix] = _unchanged

    @property
    def required_keys(self) -> tuple[str, ...]:
        """All the keys under the architecture's name that llama.cpp does not load a model without."""
        return KEYS_OF_EVERY_MODEL + self.own_keys

    def applies_scale(self, weight: str) -> bool:
        """Whether llama.cpp is known to multiply this weight by its `.scale`. If not, the scale must be folded in."""
        return self.applies_scales and not self.mishandles_scale(weight)

    def mishandles_scale(self, weight: str) -> bool:
        """Whether llama.cpp is known to refuse or to ignore a `.scale` beside this weight."""
        name = without_layer(weight)
        is_loaded = weight == OUTPUT or (layer_of(weight) is not None and _SCALES_LOADED.fullmatch(name))
        return not (is_loaded or name in self.also_scales) or name in self.ignores_scales_of


# What most records begin with. Use these only once logits have shown that scales and a fused `attn_qkv` both work.
standard = partial(Architecture, own_keys=(RMS_EPSILON,), applies_scales=True, takes_fused_qkv=True)
uniform = partial(standard, has_uniform_layers=True)
