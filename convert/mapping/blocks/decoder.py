"""The parts that most decoder-only families share."""

import numpy as np

from gguf_tools.tensors.operations import reshape
from gguf_tools.tensors.sources import Source

from ..builder import Model, Role, Scope
from ..config import Decoder
from .rope import paired_order

SILU = ("silu", "swish")
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")  # llama.cpp has only the tanh form


def begin(
    model: Model, architecture: str, config: Decoder, activations: tuple[str, ...] = SILU, *, rms: bool = True
) -> None:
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
            "attention.layer_norm_rms_epsilon" if rms else "attention.layer_norm_epsilon": config.rms_norm_eps,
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


def add_window(model: Model, window: int, slides: list[bool]) -> None:
    model.set({"attention.sliding_window": window, "attention.sliding_window_pattern": slides})


def embedding_and_head(model: Model, config: Decoder, module: str = "embed_tokens", *, can_tie: bool = True) -> None:
    """`can_tie` says whether the runtime takes the embedding for the head, if the file has none."""
    root, shape = model.root, (config.vocab_size, config.hidden_size)
    tied, has_head = config.tie_word_embeddings, root.has("lm_head.weight") or root.has("lm_head.qweight")
    only_head = tied and has_head and not root.has(f"{module}.")  # safetensors keeps either of a tied pair
    head = embedding = root.read("lm_head.weight" if only_head else f"{module}.weight", *shape)
    root.put("token_embd.weight", embedding, Role.EMBEDDING)
    if not tied or (has_head and not only_head):
        head = root.read("lm_head.weight", *shape)
    is_shared = tied and (head is embedding or _same_values(embedding, head))
    if tied and not is_shared and not head.is_quantized:
        model.warnings.append("The config ties lm_head to the embedding, but the two differ, so both are written.")
    if not (is_shared and can_tie):
        root.put("output.weight", head, Role.MATMUL)


def frame(model: Model, config: Decoder, *, can_tie: bool = True) -> None:
    """All that is outside the layers, under its usual names."""
    embedding_and_head(model, config, can_tie=can_tie)
    model.root.norm("output_norm", "norm", config.hidden_size)


def _same_values(first: Source, second: Source) -> bool:
    step = max((1 << 20) // first.row_length, 1)
    spans = ((start, min(start + step, first.rows)) for start in range(0, first.rows, step))
    return all(np.array_equal(first.floats(*span), second.floats(*span)) for span in spans)


def attention(
    layer: Scope,
    config: Decoder,
    *,
    paired: bool = False,
    bias: bool = False,
    out_bias: bool = False,
    module: str = "self_attn",
) -> None:
    """`paired` reorders Q and K for a runtime that rotates neighbouring elements."""
    block, hidden = layer.at(module), config.hidden_size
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


def layer_norms(layer: Scope, hidden: int, second: str = "ffn_norm", *, bias: bool = False) -> None:
    layer.norm("attn_norm", "input_layernorm", hidden, bias=bias)
    layer.norm(second, "post_attention_layernorm", hidden, bias=bias)


def qk_norms(layer: Scope, q_size: int, k_size: int) -> None:
    layer.norm("attn_q_norm", "self_attn.q_norm", q_size)
    layer.norm("attn_k_norm", "self_attn.k_norm", k_size)


def fused_mlp(block: Scope, hidden: int, width: int) -> None:
    """Gate and up are one matrix, and llama.cpp splits the result."""
    block.linear("ffn_up", "gate_up_proj", 2 * width, hidden)
    block.linear("ffn_down", "down_proj", hidden, width)


def plain_mlp(block: Scope, up: str, down: str, hidden: int, width: int, *, bias: bool, suffix: str = "") -> None:
    block.linear(f"ffn_up{suffix}", up, width, hidden, bias=bias)
    block.linear(f"ffn_down{suffix}", down, hidden, width, bias=bias)


def require_full_heads(model: Model, config: Decoder) -> None:
    model.require(config.q_size == config.hidden_size, "heads that do not add up to hidden_size")
