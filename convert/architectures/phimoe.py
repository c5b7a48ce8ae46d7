"""Phi-3.5-MoE."""

from typing import Any

import numpy as np
from pydantic import model_validator

from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.operations import apply, rescale
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Flag, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, experts, hyperparameters, norms
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_MSCALES = ("long_mscale", "short_mscale")
# Scores this small leave the ranking as it is, and give both chosen experts half the weight, to within 0.1%.
_ROUTER_GAIN = np.float32(2**-12)


class PhiMoe(Decoder):
    """The keys and defaults of transformers' `PhimoeConfig`."""

    harmless_keys = {"input_jitter_noise"}
    assumed_values = {"num_experts_per_tok": 2}
    in_transformers = InTransformers(renames=((r"\.router\.", ".gate."),))

    vocab_size: Size = 32064
    intermediate_size: Size = 6400
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 1e6
    sliding_window: Length | None = None
    num_local_experts: Size = 16
    lm_head_bias: Flag = False
    long_mscale: Positive | None = None
    short_mscale: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _move_mscales_out_of_rope(cls, content: dict[str, Any]) -> dict[str, Any]:
        moved = dict(content)
        for place in ("rope_parameters", "rope_scaling"):
            if isinstance(block := content.get(place), dict):
                moved |= {key: block[key] for key in _MSCALES if key in block}
                moved[place] = {key: value for key, value in block.items() if key not in _MSCALES}
        return moved


@family(PhiMoe, "phimoe", "PhiMoEForCausalLM", "PhimoeForCausalLM")
def phimoe(model: Model, config: PhiMoe) -> None:
    """Map a Phi-3.5-MoE, as nearly as llama.cpp can compute it."""
    hidden = config.hidden_size
    hyperparameters.set_architecture(model, "phimoe", config)
    attention.require_full_heads(model, config)
    model.require(config.attention_bias and config.lm_head_bias, "attention or a head without biases")
    attention.limit_context_to_window(model, config, config.sliding_window)
    _add_rope(model, config)
    experts.set_counts(model, config.num_local_experts, 2, None)
    model.warnings.append(
        "llama.cpp's norms do not subtract the mean as this model's do, and it cannot weight experts whose scores "
        "nearly tie as this model does. So its logits differ from transformers'; gguf-verify measures by how much."
    )
    embeddings.add_with_head(model, config, can_tie=False)
    model.root.put("output.bias", model.root.read("lm_head.bias", config.vocab_size))
    model.root.norm("output_norm", "norm", hidden, bias=True)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden, bias=True)
        attention.add_projections(layer, config, bias=True, out_bias=True)
        block = experts.sparse_moe_block(layer)
        experts.add_router(block, config.num_local_experts, hidden, "router" if block.has("router.") else "gate")
        experts.add_routed(block, config.num_local_experts, hidden, config.intermediate_size)
        _give_each_expert_a_weight_of_one(layer)


def _add_rope(model: Model, config: PhiMoe) -> None:
    rope = rope_of(config)
    if rope.rope_type != "default":
        model.require(rope.rope_type == "longrope", f"the RoPE type {rope.rope_type}")
        model.require(config.long_mscale == config.short_mscale, "a long_mscale that is not the short_mscale")
        rope.attention_factor = config.long_mscale
    add_rope(model, rope, config.head_size, RopeSupport.LONG_ROPE)


def _give_each_expert_a_weight_of_one(layer: Scope) -> None:
    """The model's router, SparseMixer, adds its two experts' outputs whole. llama.cpp's weights sum to one."""
    tensors = layer.model.tensors
    router = tensors[f"{layer.target}ffn_gate_inp.weight"].source
    layer.put("ffn_gate_inp.weight", apply(router, _flattened))
    down = tensors[f"{layer.target}ffn_down_exps.weight"].source
    layer.put("ffn_down_exps.weight", _twice(down), Role.MATMUL)


def _twice(source: Source) -> Source:
    if source.packing and source.packing.scale:  # it can stay packed
        return rescale(source, np.array([2], np.float32))
    return apply(source, _doubled)


def _flattened(router: Floats) -> Floats:
    return router * _ROUTER_GAIN


def _doubled(values: Floats) -> Floats:
    return values * np.float32(2)
