"""GPTBigCode: StarCoder, SantaCoder and the largest Granite Code models."""

from ..checkpoint.fields import Flag
from ..mapping.blocks import feed_forward, fused_attention
from ..mapping.blocks.gpt2 import Gpt2, gpt2_layers
from ..mapping.builder import Model
from ..mapping.family import family


class GptBigCode(Gpt2):
    """The keys and defaults of transformers' `GPTBigCodeConfig`."""

    harmless_keys = {
        "attention_softmax_in_fp32",
        "scale_attention_softmax_in_fp32",
        "inference_runner",
        "max_batch_size",
        "max_sequence_length",
        "pad_key_length",
        "pre_allocate_kv_cache",
        "validate_runner_input",
    }

    hidden_act: str = "gelu_pytorch_tanh"
    multi_query: Flag = True

    def model_post_init(self, _context: object, /) -> None:
        """Fill in the number of key-value heads."""
        self.num_key_value_heads = 1 if self.multi_query else None


@family(GptBigCode, "gpt_bigcode", "GPTBigCodeForCausalLM")
def gpt_bigcode(model: Model, config: GptBigCode) -> None:
    """Map a GPTBigCode: a GPT-2 with plain linear layers, and usually one key-value head."""
    hidden, width = config.hidden_size, config.intermediate_size
    for layer in gpt2_layers(model, "starcoder", config):
        fused_attention.add_projections(
            layer.at("attn"), config, "c_attn", "c_proj", interleaved=True, bias=True, out_bias=True
        )
        feed_forward.add_ungated(layer.at("mlp"), "c_fc", "c_proj", hidden, width, bias=True)
