"""Qwen3.5, dense and MoE. Its delta nets have separate input projections."""

from typing import Literal

from pydantic import Field

from ..checkpoint.fields import Layers, Size
from ..mapping.blocks import delta_net, feed_forward, mrope
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.blocks.qwen import add_qwen_experts, set_qwen_experts
from ..mapping.blocks.qwen_hybrid import Qwen3Next, QwenHybrid, hybrid_layers
from ..mapping.builder import Model
from ..mapping.family import family

# Which of an image's positions goes to which section. No config has it: it comes with the wrapper, MiniCPM-V 4.7.
_SectionOrder = Literal["zyxt"]


class Qwen35(QwenHybrid):
    """The keys and defaults of transformers' `Qwen3_5TextConfig`."""

    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4
    mrope_section_order: _SectionOrder | None = None


class Qwen35Moe(Qwen3Next):
    """The keys and defaults of transformers' `Qwen3_5MoeTextConfig`."""

    vocab_size: Size = 248320
    num_hidden_layers: Layers = 40
    num_experts: Size = Field(256, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: Size = 8
    mrope_section_order: _SectionOrder | None = None


@family(Qwen35, "qwen3_5_text", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
def qwen35(model: Model, config: Qwen35) -> None:
    """Map a dense Qwen3.5."""
    for layer in hybrid_layers(model, "qwen35", config, delta_net.add_split):
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
    _set_mrope_sections(model, config)


@family(Qwen35Moe, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
def qwen35_moe(model: Model, config: Qwen35Moe) -> None:
    """Map a Qwen3.5 with routed experts and a shared one in every layer."""
    for layer in hybrid_layers(model, "qwen35moe", config, delta_net.add_split):
        add_qwen_experts(layer.at("mlp"), config)
    set_qwen_experts(model, config, normalizes=True)
    _set_mrope_sections(model, config)


def _set_mrope_sections(model: Model, config: Qwen35 | Qwen35Moe) -> None:
    mrope.set_interleaved_sections(model, config, [11, 11, 10])
    model.set({"rope.section_order": config.mrope_section_order})
