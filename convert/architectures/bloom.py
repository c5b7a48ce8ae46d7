"""BLOOM, which has ALiBi in place of RoPE."""

from pydantic import AliasChoices, Field

from ..checkpoint.fields import Flag, Layers, Length, Positive, Size
from ..mapping.blocks import attention, embeddings, feed_forward, fused_attention, hyperparameters, norms
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.family import family


class Bloom(Decoder):
    """The keys and defaults of transformers' `BloomConfig`."""

    harmless_keys = {
        "attention_softmax_in_fp32",
        "masked_softmax_fusion",
        "offset_alibi",
        "skip_bias_add",
        "skip_bias_add_qkv",
        "slow_but_exact",
    }
    assumed_values = {"apply_residual_connection_post_layernorm": False}

    vocab_size: Size = 250880
    hidden_size: Size = Field(64, validation_alias=AliasChoices("n_embed", "hidden_size"))
    intermediate_size: Size = 256
    num_hidden_layers: Layers = Field(2, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    num_attention_heads: Size = Field(8, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    # ALiBi sets no limit. The published models were trained at this length.
    max_position_embeddings: Length = Field(2048, validation_alias="seq_length")
    hidden_act: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_epsilon")
    tie_word_embeddings: Flag = True

    def model_post_init(self, _context: object, /) -> None:
        """Set the sizes that BLOOM has no keys for."""
        self.intermediate_size = 4 * self.hidden_size
        self.num_key_value_heads = None


@family(Bloom, "bloom", "BloomForCausalLM", "BloomModel")
def bloom(model: Model, config: Bloom) -> None:
    """Map a BLOOM, which has a norm after its embedding, and Q, K and V fused head by head."""
    hidden, width = config.hidden_size, config.intermediate_size
    hyperparameters.set_architecture(model, "bloom", config, hyperparameters.GELU, rms=False)
    attention.require_full_heads(model, config)
    model.require(config.is_causal is not False, "is_causal false")
    embeddings.add_with_head(model, config, "word_embeddings")
    model.root.norm("token_embd_norm", "word_embeddings_layernorm", hidden, bias=True)
    model.root.norm("output_norm", "ln_f", hidden, bias=True)
    for layer in model.layers(config.num_hidden_layers, "h"):
        norms.add_pre_norms(layer, hidden, bias=True)
        fused_attention.add_projections(
            layer.at("self_attention"), config, "query_key_value", "dense", interleaved=True, bias=True, out_bias=True
        )
        feed_forward.add_ungated(layer.at("mlp"), "dense_h_to_4h", "dense_4h_to_h", hidden, width, bias=True)
