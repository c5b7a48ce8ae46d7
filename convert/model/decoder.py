"""The parts that most decoder-only families share."""

import numpy as np

from gguf_tools.operations import reshape
from gguf_tools.sources import Source

from .builder import Model, Role, Scope
from .config import Decoder
from .rope import paired_order

SILU = ("silu", "swish")


def begin(model: Model, architecture: str, config: Decoder, activations: tuple[str, ...] = SILU) -> None:
    model.architecture = architecture
    model.require(config.hidden_act in activations, f"the activation '{config.hidden_act:.40}'")
    model.set(
        {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "vocab_size": config.vocab_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.kv_heads,
            "attention.key_length": config.head_size,
            "attention.value_length": config.head_size,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        }
    )


def limit_to_window(model: Model, config: Decoder, window: int | None) -> None:
    """For a runtime with no sliding window: it is right as long as the window holds the whole context."""
    if window and window < config.max_position_embeddings:
        model.set({"context_length": window})
        model.warnings.append(
            f"llama.cpp's {model.architecture} architecture has no sliding window, so the context length is written "
            f"as the window's {window}, not {config.max_position_embeddings}."
        )


def embedding_and_head(model: Model, config: Decoder) -> None:
    root, shape = model.root, (config.vocab_size, config.hidden_size)
    tied, has_head = config.tie_word_embeddings, root.has("lm_head.weight") or root.has("lm_head.qweight")
    only_head = tied and has_head and not root.has("embed_tokens.")  # safetensors keeps either of a tied pair
    embedding = root.read("lm_head.weight" if only_head else "embed_tokens.weight", *shape)
    root.put("token_embd.weight", embedding, Role.EMBEDDING)
    if tied and (only_head or not has_head):
        return
    head = root.read("lm_head.weight", *shape)
    if tied and _same_values(embedding, head):
        return
    if tied and not head.is_quantized:
        model.warnings.append("The config ties lm_head to the embedding, but the two differ, so both are written.")
    root.put("output.weight", head, Role.MATMUL)


def _same_values(first: Source, second: Source) -> bool:
    step = max((1 << 20) // first.row_length, 1)
    spans = ((start, min(start + step, first.rows)) for start in range(0, first.rows, step))
    return all(np.array_equal(first.floats(*span), second.floats(*span)) for span in spans)


def attention(
    layer: Scope, config: Decoder, *, paired: bool = False, bias: bool = False, out_bias: bool = False
) -> None:
    """`paired` reorders Q and K for a runtime that rotates neighbouring elements."""
    block, hidden = layer.at("self_attn"), config.hidden_size
    for letter, heads in (("q", config.num_attention_heads), ("k", config.kv_heads), ("v", config.kv_heads)):
        order = paired_order(heads, config.head_size) if paired and letter != "v" else None
        block.linear(f"attn_{letter}", f"{letter}_proj", heads * config.head_size, hidden, bias=bias, order=order)
    block.linear("attn_output", "o_proj", hidden, config.q_size, bias=out_bias)
    cache_scales(block)


def cache_scales(block: Scope) -> None:
    """The scales of an FP8 KV cache, where the checkpoint has them."""
    weights = block.model.weights
    for letter in "kv":
        for name in (f"{letter}_proj.{letter}_scale", f"{letter}_scale", f"attn.{letter}_scale"):
            stored = weights.tensors.get(block.origin + name) if weights else None
            if stored and stored.count == 1:
                block.put(f"attn_{letter}.{letter}_scale", reshape(block.read(name, *stored.shape), (1,)))
            elif stored:
                block.read(name, *stored.shape)
                block.model.warnings.append("KV-cache scales are left out: llama.cpp takes one a layer, not several.")


def gated_mlp(block: Scope, hidden: int, width: int, *, bias: bool = False, suffix: str = "") -> None:
    block.linear(f"ffn_gate{suffix}", "gate_proj", width, hidden, bias=bias)
    block.linear(f"ffn_up{suffix}", "up_proj", width, hidden, bias=bias)
    block.linear(f"ffn_down{suffix}", "down_proj", hidden, width, bias=bias)


def layer_norms(layer: Scope, hidden: int) -> None:
    layer.norm("attn_norm", "input_layernorm", hidden)
    layer.norm("ffn_norm", "post_attention_layernorm", hidden)
