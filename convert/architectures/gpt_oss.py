"""gpt-oss, with its experts in MXFP4 or in floats."""

from typing import Any

import numpy as np
from pydantic import Field

from gguf_tools.common.arrays import Indices
from gguf_tools.tensors.operations import stack, take
from gguf_tools.tensors.sources import Source

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, decoder, experts, norms
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.rope import RopeSupport
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    """The keys and defaults of transformers' `GptOssConfig`."""

    harmless_keys = {"experts_per_token", "initial_context_length"}  # OpenAI's names for keys that it has too

    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: Layers = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive | None = 150000.0
    rope_parameters: dict[str, Any] | None = _ROPE
    attention_bias: Flag = True
    sliding_window: Length = 128
    num_local_experts: Size = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 4
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702


@family(GptOss, "gpt_oss", "GptOssForCausalLM")
def gpt_oss(model: Model, config: GptOss) -> None:
    """Map a gpt-oss, with its attention sinks and its experts' biases."""
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    decoder.begin(model, "gpt-oss", config, RopeSupport.APPROXIMATE_YARN, can_tie=False)
    model.require(config.attention_bias, "no attention_bias")
    model.require((config.swiglu_limit, config.swiglu_alpha) == (7, 1.702), "another swiglu_limit or swiglu_alpha")
    attention.set_sliding_window(model, config.sliding_window, config.layers_of("sliding_attention", 2))
    experts.set_counts(model, count, config.num_experts_per_tok, width)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, hidden, "post_attention_norm")
        attention.add_projections(layer, config, bias=True, out_bias=True)
        layer.put("attn_sinks.weight", layer.read("self_attn.sinks", config.num_attention_heads))
        experts.add_router(layer, count, hidden, "mlp.router", bias=True)
        _add_experts(layer.at("mlp.experts"), count, hidden, width)


def _add_experts(block: Scope, count: int, hidden: int, width: int) -> None:
    if block.has("gate_proj.bias"):  # MLX has parted gate and up
        for name, outputs, inputs in (("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)):
            weight = stack([block.read(f"{index}.{name}_proj.weight", outputs, inputs) for index in range(count)])
            block.put(f"ffn_{name}_exps.weight", weight, Role.MATMUL)
            block.put(f"ffn_{name}_exps.bias", block.read(f"{name}_proj.bias", count, outputs))
        return
    if block.has("0."):
        _add_linear_experts(block, count, hidden, width)
        return
    gate_up = block.read("gate_up_proj", count, 2 * width, hidden, transposed=True)
    gate, up = (take(gate_up, -2, rows) for rows in _gate_and_up_rows(width))
    experts_of = {"gate": gate, "up": up, "down": block.read("down_proj", count, hidden, width, transposed=True)}
    for name, bias in _fused_biases(block, count, hidden, width).items():
        block.put(f"ffn_{name}_exps.weight", experts_of[name], Role.MATMUL)
        block.put(f"ffn_{name}_exps.bias", bias)


def _add_linear_experts(block: Scope, count: int, hidden: int, width: int) -> None:
    """llm-compressor quantizes three linear layers for each expert. If it repacks them, it fuses their biases again."""
    fused = _fused_biases(block, count, hidden, width) if block.has("gate_up_proj_bias") else {}
    for name, outputs, inputs in (("gate", width, hidden), ("up", width, hidden), ("down", hidden, width)):
        weights = stack([block.read(f"{index}.{name}_proj.weight", outputs, inputs) for index in range(count)])
        bias = fused.get(name) or stack([block.read(f"{index}.{name}_proj.bias", outputs) for index in range(count)])
        block.put(f"ffn_{name}_exps.weight", weights, Role.MATMUL)
        block.put(f"ffn_{name}_exps.bias", bias)


def _fused_biases(block: Scope, count: int, hidden: int, width: int) -> dict[str, Source]:
    gate_up = block.read("gate_up_proj_bias", count, 2 * width)
    gate, up = (take(gate_up, -1, rows) for rows in _gate_and_up_rows(width))
    return {"gate": gate, "up": up, "down": block.read("down_proj_bias", count, hidden)}


def _gate_and_up_rows(width: int) -> tuple[Indices, Indices]:
    """The two projections are interleaved, row by row."""
    return np.arange(0, 2 * width, 2), np.arange(1, 2 * width, 2)
