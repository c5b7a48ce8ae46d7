"""Limite: norms with no weights, learned gains, value embeddings, and layers that mix earlier ones' inputs (MUDD)."""

from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from gguf_tools.container.values import Kind, array
from gguf_tools.storage.documents import Document
from gguf_tools.tensors.elementwise import apply
from gguf_tools.tensors.operations import take
from gguf_tools.tensors.sources import constant

from ..checkpoint.fields import Count, Flag, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters
from ..mapping.blocks.small_weights import fold_gain, read_number, read_values
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_MOST_TAPS = 512  # llama.cpp's limit, over all layers


class _SigmoidCap(Document):
    """The logits become a * sigmoid((logits + b) / c)."""

    kind: Literal["sigmoid"]
    a: Positive
    b: float
    c: Positive


class Limite(Decoder):
    """The keys of the published config."""

    harmless_keys = {
        *("source_format", "checkpoint_step", "checkpoint_world_size", "source_metadata_assumptions"),
        *("lm_head_precision_mode", "rope_cos_sin_dtype", "mudd_accumulation"),
        # These repeat other keys, or describe them in words.
        *("padded_vocab_size", "tokenizer_vocab_size", "mlp_ratio"),
        *("global_every", "rope_frac", "rope_base_global", "mudd_at", "mudd_layers"),
        *("mlp_formula", "mudd_hist_convention", "sliding_window_convention"),
    }
    assumed_values = {
        "pos_mode": "rope",
        "rope_style": "interleaved_pairs_odd_lane_sign_flip",
        "rope_per_layer": False,
        "qk_norm": "rms_pre_rope",
        "rms_norm_has_weight": False,
        "rms_norm_eps_mode": "torch_finfo_default",
        "mlp_type": "swiglu",
        "attn_gate_applied": "per_head_before_o_proj",
        "ve_head_slice": "first_num_key_value_heads",
        "ve_applied_before_qk_norm": True,
        "global_nope": True,
        "global_window": -1,
        "mudd_r_site": "resid",
        "final_softcap": 0,
    }
    in_transformers = InTransformers(exists=False)

    tie_word_embeddings: Flag = True
    rms_norm_eps: Positive = 2.0**-23  # torch's default, which is F32's
    attention_softmax_scale: Positive
    sliding_window: Size  # the tokens before the one that attends
    global_layers: list[Count]
    rope_n_pairs: Size = Field(gt=1)
    rope_base_local: Positive
    softcap_logits: _SigmoidCap
    attn_gate_channels: Count = 0
    attn_gate_scale: Positive = 2.0
    ve_layers: list[Count]
    ve_dim: Size
    ve_stored_heads: Size | None = None
    ve_gate_channels: Size
    ve_gate_scale: Positive
    xsa: Flag = False
    xsa_layers: list[Count] = []
    xsa_normalize_eps: Positive = 1e-4
    mudd: Flag = False
    mudd_mlp: Flag = False
    mudd_taps: Count = 0
    mudd_inter: Count = 0
    mudd_tap_idx: dict[str, list[Count]] = {}

    def taps_of(self, layer: int) -> list[int]:
        """The layers whose inputs a layer mixes, if it does."""
        return self.mudd_tap_idx.get(str(layer), []) if self.mudd else []


@family(Limite, "limite", "LimiteForCausalLM")
def limite(model: Model, config: Limite) -> None:
    """Map a Limite. The gains that llama.cpp has no tensors for go into the matrices."""
    _set_keys(model, config)
    embeddings.add_with_head(model, config)
    _add_value_embedding(model, config)
    for layer in model.layers(config.num_hidden_layers):
        _add_attention(layer, config)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
        fold_gain(layer, "ffn_down.weight", read_number(layer, "post_lambda_mlp"))
        for name, stored in (("attn", "resid_lambda_attn"), ("ffn", "resid_lambda_mlp")):
            layer.put(f"{name}_resid_scale.weight", constant(layer.origin + stored, [read_number(layer, stored)]))
        if config.taps_of(layer.index):
            _add_mixer(Scope(model, layer.target, "mudd.", layer.index), config)
    if not config.mudd:
        model.root.leave_out(r"mudd\.")


def _set_keys(model: Model, config: Limite) -> None:
    layers, pairs, cap = range(config.num_hidden_layers), config.rope_n_pairs, config.softcap_logits
    hyperparameters.set_architecture(model, "limite", config)
    model.require(not config.attention_bias, "attention_bias")
    model.require(2 * pairs <= config.head_size, "more rope_n_pairs than a head has")
    widest = max(config.attn_gate_channels, config.ve_gate_channels)
    model.require(widest <= config.hidden_size, "a gate that reads more channels than there are")
    # The model's last pair turns at 1 / base, and llama.cpp's one step short of that.
    model.set({"rope.dimension_count": 2 * pairs, "rope.freq_base": config.rope_base_local ** (pairs / (pairs - 1))})
    attention.set_sliding_window(model, config.sliding_window + 1, [it not in config.global_layers for it in layers])
    epsilon = config.xsa_normalize_eps if config.xsa else 0.0
    model.set({"attention.scale": config.attention_softmax_scale, "attention.xsa_epsilon": epsilon})
    model.keys["limite.final_logit_sigmoid_capping"] = array(Kind.FLOAT32, [cap.a, cap.b, cap.c])
    if any(map(config.taps_of, layers)):
        count = config.mudd_taps
        model.require(config.mudd_mlp and config.mudd_inter, "mudd with no mudd_mlp")
        model.require(count * len(layers) <= _MOST_TAPS, f"{count} mudd_taps in {len(layers)} layers")
        for index in filter(config.taps_of, layers):
            taps = config.taps_of(index)
            model.require(len(taps) == count and max(taps) <= index, f"these mudd_tap_idx for layer {index}")
        indices = [tap for index in layers for tap in config.taps_of(index) or [-1] * count]
        model.set({"mudd.feed_forward_length": config.mudd_inter, "mudd.tap_count": count, "mudd.tap_indices": indices})


def _add_value_embedding(model: Model, config: Limite) -> None:
    """The first heads of the table serve, and one that is narrower than a value is filled up with zeros."""
    width, heads = config.ve_dim, config.ve_stored_heads or config.num_attention_heads
    model.require(width <= config.head_size and heads >= config.kv_heads, "value embeddings that do not fit the heads")
    table = model.root.read("value_embeds.weight", config.vocab_size, heads * width)
    head, place = np.divmod(np.arange(config.kv_size), config.head_size)
    gains = np.where(place < width, config.ve_gate_scale, 0).astype(np.float32)
    values = apply(take(table, -1, head * width + place % width), partial(np.multiply, gains))
    model.root.put("value_embd.weight", values, Role.EMBEDDING)


def _add_attention(layer: Scope, config: Limite) -> None:
    block, heads = layer.at("self_attn"), config.num_attention_heads

    def swapped_pairs(count: int, size: int) -> np.ndarray:
        """The model turns each pair the other way round."""
        rows = np.arange(count * size)
        return np.where(rows % size < 2 * config.rope_n_pairs, rows ^ 1, rows)

    attention.add_projections(layer, config, order=swapped_pairs)
    for letter in "qkv":
        fold_gain(layer, f"attn_{letter}.weight", read_number(block, "qkv_scale"))
    gain = read_number(block, "o_scale") * read_number(layer, "post_lambda_attn")
    fold_gain(layer, "attn_output.weight", gain * (config.attn_gate_scale if config.attn_gate_channels else 1))
    if config.attn_gate_channels:
        _add_gate(block, "attn_gate", read_values(block, "attn_gate", heads, config.attn_gate_channels), config)
    if layer.index in config.ve_layers:
        gate = read_values(block, "ve_gate", config.ve_stored_heads or heads, config.ve_gate_channels)
        _add_gate(block, "attn_ve_gate", gate[: config.kv_heads], config)
    if config.xsa and layer.index in config.xsa_layers:
        alpha = np.tanh(read_values(block, "xsa_alpha", heads), dtype=np.float64)  # float32's depends on the CPU
        block.put("attn_xsa_alpha.weight", constant(block.origin + "xsa_alpha", alpha))
    block.leave_out("xsa_alpha$")  # every layer has one


def _add_gate(block: Scope, name: str, weight: np.ndarray, config: Limite) -> None:
    """The model's gates read only the first channels, and llama.cpp's all."""
    padded = np.pad(weight, ((0, 0), (0, config.hidden_size - weight.shape[1])))
    block.put(f"{name}.weight", constant(block.origin + name, padded))


def _add_mixer(block: Scope, config: Limite) -> None:
    """One set of weights mixes the attention's input, and one the residual. llama.cpp takes both as one matrix."""
    shape = (config.num_hidden_layers, config.mudd_taps)
    block.put("mudd_down.weight", block.read("dense1", config.mudd_inter, config.hidden_size))
    for name, stored, more in (("weight", "dense2", [config.mudd_inter]), ("bias", "bias", [])):
        halves = [read_values(block, stored + suffix, *shape, *more)[block.index] for suffix in ("", "_mlp")]
        block.put(f"mudd_up.{name}", constant(block.origin + stored, np.concatenate(halves)))
