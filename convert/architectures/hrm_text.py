"""HRM-Text: two stacks of layers that take turns, each several times."""

from typing import Annotated

import numpy as np
from pydantic import Field

from gguf_tools.common.diagnostics import major_difference
from gguf_tools.tensors.operations import take

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, hyperparameters
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model, Role, Scope
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

_MOST_LAYERS = 512  # in llama.cpp, where each pass through a layer counts as one


class HrmText(Decoder):
    """The keys and defaults of transformers' `HrmTextConfig`."""

    harmless_keys = {"L_bp_cycles"}
    assumed_values = {"mlp_bias": False}
    in_transformers = InTransformers(obstacle="passes through its layers several times")

    vocab_size: Size = 151808
    hidden_size: Size = 1536
    intermediate_size: Size = 4096
    num_hidden_layers: Layers = 16  # of one stack, unless `num_layers_per_stack` gives that
    num_layers_per_stack: Layers | None = None
    num_attention_heads: Size = 12
    head_dim: Size | None = 128
    max_position_embeddings: Length = 2048
    high_cycles: Layers = Field(2, validation_alias="H_cycles")
    low_cycles: Layers = Field(3, validation_alias="L_cycles")
    initializer_range: Annotated[Positive, Field(le=1)] = 0.02
    embedding_scale: Positive | None = None
    prefix_lm: Flag = True


@family(HrmText, "hrm_text", "HrmTextForCausalLM")
def hrm_text(model: Model, config: HrmText) -> None:
    """Map an HRM-Text. Its norms have no weights, and every head has its own K and V."""
    depth = config.num_layers_per_stack or config.num_hidden_layers
    passes = depth * config.high_cycles * (config.low_cycles + 1)
    config = config.model_copy(update={"num_hidden_layers": passes, "num_key_value_heads": None})
    hyperparameters.set_architecture(model, "hrm_text", config)
    model.require(passes <= _MOST_LAYERS, f"{passes} passes through a layer")
    model.require(not config.attention_bias, "attention_bias")
    add_rope(model, rope_of(config), config.head_size)
    model.set(
        {
            "embedding_scale": config.embedding_scale or 1 / config.initializer_range,
            "hrm.layers_per_stack": depth,
            "hrm.h_cycles": config.high_cycles,
            "hrm.l_cycles": config.low_cycles,
            "hrm.prefix_lm": config.prefix_lm,
        }
    )
    if config.prefix_lm:
        model.warnings.append(
            major_difference(
                "prefix-lm",
                "prefix_lm",
                "The model was trained to read its prompt in both directions, and llama.cpp reads it causally, "
                "so every token of a prompt gets another state.",
            )
        )
    embeddings.add_with_head(model, config)
    model.root.put("hrm.z_l_init", model.root.read("z_L_init", config.hidden_size))
    for layer in model.layers(depth, "L_module.layers"):
        _add_layer(layer, config)
    for layer in model.layers(depth, "H_module.layers"):
        _add_layer(Scope(model, f"blk.{depth + layer.index}.", layer.origin, depth + layer.index), config)


def _add_layer(layer: Scope, config: HrmText) -> None:
    hidden, width = config.hidden_size, config.intermediate_size
    if layer.has("self_attn."):  # transformers' own names
        attention.add_projections(layer, config)
        layer.linear("attn_gate", "self_attn.gate_proj", config.q_size, hidden)
        feed_forward.add_gated(layer.at("mlp"), hidden, width)
        return
    _add_split(layer, "attn.gqkv_proj", ("attn_gate", "attn_q", "attn_k", "attn_v"), config.q_size, hidden)
    layer.linear("attn_output", "attn.o_proj", hidden, config.q_size)
    _add_split(layer, "mlp.gate_up_proj", ("ffn_gate", "ffn_up"), width, hidden)
    layer.linear("ffn_down", "mlp.down_proj", hidden, width)
    attention.declare_values(layer, config)
    feed_forward.declare_gated(layer, width)


def _add_split(layer: Scope, module: str, names: tuple[str, ...], outputs: int, inputs: int) -> None:
    """Share the rows of one stored weight equally among the named tensors."""
    whole = layer.read(f"{module}.weight", len(names) * outputs, inputs)
    for place, name in enumerate(names):
        layer.put(f"{name}.weight", take(whole, -2, place * outputs + np.arange(outputs)), Role.MATMUL)
