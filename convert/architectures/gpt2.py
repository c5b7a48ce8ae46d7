"""GPT-2. Its Conv1D layers are linear layers stored transposed."""

from ..mapping.blocks.attention import add_kv_cache_scales
from ..mapping.blocks.gpt2 import Gpt2, gpt2_layers
from ..mapping.builder import Model
from ..mapping.family import family


@family(Gpt2, "gpt2", "GPT2LMHeadModel")
def gpt2(model: Model, config: Gpt2) -> None:
    """Map a GPT-2, with its table of positions."""
    hidden, width = config.hidden_size, config.intermediate_size
    for layer in gpt2_layers(model, "gpt2", config):
        layer.linear("attn_qkv", "attn.c_attn", 3 * hidden, hidden, bias=True, transposed=True)
        layer.linear("attn_output", "attn.c_proj", hidden, hidden, bias=True, transposed=True)
        add_kv_cache_scales(layer.at("attn"))
        layer.linear("ffn_up", "mlp.c_fc", width, hidden, bias=True, transposed=True)
        layer.linear("ffn_down", "mlp.c_proj", hidden, width, bias=True, transposed=True)
