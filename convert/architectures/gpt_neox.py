"""GPT-NeoX and Pythia."""

from pydantic import Field

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, fused_attention, hyperparameters, norms
from ..mapping.blocks.rope import RopeSupport, add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers


class GptNeoX(Decoder):
    """The keys and defaults of transformers' `GPTNeoXConfig`."""

    in_transformers = InTransformers(renames=(("^lm_head", "embed_out"), ("^embed_out", "embed_in")))

    vocab_size: Size = 50432
    hidden_size: Size = 6144
    intermediate_size: Size = 24576
    num_hidden_layers: Layers = 44
    num_attention_heads: Size = 64
    max_position_embeddings: Length = 2048
    hidden_act: str = "gelu"
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_eps")
    attention_bias: Flag = True
    use_parallel_residual: Flag = True
    rope_theta: Positive | None = Field(10000.0, validation_alias="rotary_emb_base")
    partial_rotary_factor: Positive | None = Field(0.25, validation_alias="rotary_pct")

    def model_post_init(self, _context: object, /) -> None:
        """Every head has a key and a value of its own, whatever the config says."""
        self.num_key_value_heads = None


@family(GptNeoX, "gpt_neox", "GPTNeoXForCausalLM")
def gpt_neox(model: Model, config: GptNeoX) -> None:
    """Map a GPT-NeoX, whose Q, K and V are fused head by head."""
    hidden, width = config.hidden_size, config.intermediate_size
    hyperparameters.set_architecture(model, "gptneox", config, hyperparameters.GELU, rms=False)
    attention.require_full_heads(model, config)
    model.require(config.attention_bias, "attention without biases")
    model.set({"use_parallel_residual": config.use_parallel_residual})
    add_rope(model, rope_of(config), config.head_size, RopeSupport.PARTIAL)
    if model.root.has("embed_out."):
        embeddings.add_with_named_head(model, config, "embed_in", "embed_out")
    else:
        embeddings.add_with_head(model, config, "embed_in", can_tie=False)
    model.root.norm("output_norm", "final_layer_norm", hidden, bias=True)
    model.root.leave_out(r"layers\.\d+\.attention\.(masked_)?bias")  # causal masks
    for layer in model.layers(config.num_hidden_layers, "layers"):
        norms.add_pre_norms(layer, hidden, bias=True)
        fused_attention.add_projections(
            layer.at("attention"), config, "query_key_value", "dense", interleaved=True, bias=True, out_bias=True
        )
        feed_forward.add_ungated(layer.at("mlp"), "dense_h_to_4h", "dense_4h_to_h", hidden, width, bias=True)
