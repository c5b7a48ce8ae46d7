"""nomic-bert: a BERT with RoPE, gated feed-forward blocks, and no biases but the norms'."""

from typing import Any

from pydantic import AliasChoices, Field

from ..checkpoint.fields import Layers, Positive, Size
from ..mapping.blocks import feed_forward, hyperparameters
from ..mapping.blocks.bert import Bert, add_token_types, begin_bert
from ..mapping.blocks.rope import add_rope, rope_of
from ..mapping.builder import Model
from ..mapping.family import family
from ..mapping.in_transformers import InTransformers

# transformers' name for a setting, and the one in the first releases, which came with their own code.
_OLDER_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}


def _either(key: str) -> AliasChoices:
    return AliasChoices(key, _OLDER_KEYS[key])


def _with_current_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[older] for key, older in _OLDER_KEYS.items() if older in settings} | settings


class NomicBert(Bert):
    """The keys and defaults of transformers' `NomicBertConfig`."""

    harmless_keys = {
        *("dense_seq_output", "fused_bias_fc", "use_flash_attn", "use_xentropy", "reorder_and_upcast_attn"),
        *("summary_activation", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
        *("pad_vocab_size_multiple", "parallel_block_tied_norm"),
        *("n_positions", "rotary_scaling_factor"),  # for texts beyond the trained length, which is the file's context
    }
    assumed_values = {
        "activation_function": "swiglu",
        "moe_every_n_layers": 0,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "scale_attn_weights": True,
        **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), False),
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"), False),
    }
    in_transformers = InTransformers(
        adapt_config=_with_current_keys,
        renames=(
            (r"^layers\.", "encoder.layers."),
            (r"embeddings\.LayerNorm", "emb_ln"),
            (r"self_attn\.o_proj", "attn.out_proj"),
            ("up_proj", "fc11"),
            ("gate_proj", "fc12"),
            ("down_proj", "fc2"),
            ("post_attention_layernorm", "norm1"),
            ("post_mlp_layernorm", "norm2"),
        ),
        fused_qkv="attn.Wqkv",
    )

    vocab_size: Size = 30528
    hidden_size: Size = Field(768, validation_alias=_either("hidden_size"))
    intermediate_size: Size = Field(3072, validation_alias=_either("intermediate_size"))
    num_hidden_layers: Layers = Field(12, validation_alias=_either("num_hidden_layers"))
    num_attention_heads: Size = Field(12, validation_alias=_either("num_attention_heads"))
    max_position_embeddings: Size = Field(2048, validation_alias=_either("max_position_embeddings"))
    rms_norm_eps: Positive = Field(1e-12, validation_alias=_either("layer_norm_eps"))
    rope_theta: Positive | None = Field(1000.0, validation_alias=_either("rope_theta"))
    hidden_act: str = "silu"


@family(NomicBert, "nomic_bert", "NomicBertModel")
def nomic_bert(model: Model, config: NomicBert) -> None:
    """Map the encoder, whose Q, K and V are one matrix."""
    hidden, width = config.hidden_size, config.intermediate_size
    begin_bert(model, "nomic-bert", config, hyperparameters.SILU)
    add_rope(model, rope_of(config), config.head_size)
    add_token_types(model, config)
    model.root.norm("token_embd_norm", "emb_ln", hidden, bias=True)
    model.root.leave_out(r"pooler\.")
    for layer in model.layers(config.num_hidden_layers, "encoder.layers"):
        layer.linear("attn_qkv", "attn.Wqkv", 3 * hidden, hidden)
        layer.linear("attn_output", "attn.out_proj", hidden, hidden)
        layer.norm("attn_output_norm", "norm1", hidden, bias=True)
        layer.linear("ffn_gate", "mlp.fc12", width, hidden)
        feed_forward.add_ungated(layer.at("mlp"), "fc11", "fc2", hidden, width, bias=False)
        layer.norm("layer_output_norm", "norm2", hidden, bias=True)
