"""MiMo-7B."""

from ..checkpoint.fields import Count
from ..mapping.blocks import attention, feed_forward, mtp, norms
from ..mapping.blocks.qwen import Qwen2, begin_qwen
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class MiMo(Qwen2):
    """It has the keys of a Qwen2, and transformers runs it as one."""

    in_transformers = InTransformers(model_type="qwen2")

    num_nextn_predict_layers: Count = 0


@family(MiMo, "mimo", "MiMoForCausalLM")
def mimo(model: Model, config: MiMo) -> None:
    """Map a MiMo-7B, which is a Qwen2 with MTP layers. llama.cpp's `qwen2` has no place for those."""
    begin_qwen(model, "qwen2", config)
    attention.require_full_heads(model, config)
    for layer in model.layers(config.num_hidden_layers):
        norms.add_pre_norms(layer, config.hidden_size)
        attention.add_projections(layer, config, bias=True)
        feed_forward.add_gated(layer.at("mlp"), config.hidden_size, config.intermediate_size)
    mtp.leave_out(model, r"mtp_layers\.", config.num_nextn_predict_layers)
