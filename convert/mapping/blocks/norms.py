"""The norms around a layer's attention and feed-forward blocks."""

from gguf_tools.common.diagnostics import Diagnostic, major_difference, minor_difference

from ..builder import Scope

_NEGLIGIBLE_EPSILON = 1e-5


def epsilon_difference(norms: str, in_model: float, in_llama_cpp: float) -> Diagnostic:
    """llama.cpp gives these norms another epsilon. The usual ones are far below the mean square of a norm's input."""
    difference = minor_difference if abs(in_model - in_llama_cpp) <= _NEGLIGIBLE_EPSILON else major_difference
    return difference(
        "norm-epsilon", norms, f"As the epsilon of {norms}, llama.cpp uses {in_llama_cpp} for {in_model}."
    )


def add_pre_norms(layer: Scope, hidden: int, ffn_name: str = "ffn_norm", *, bias: bool = False) -> None:
    """Map the norm before each block. Some architectures have another name, `ffn_name`, for the second."""
    layer.norm("attn_norm", "input_layernorm", hidden, bias=bias)
    layer.norm(ffn_name, "post_attention_layernorm", hidden, bias=bias)


def add_sandwich_norms(layer: Scope, hidden: int) -> None:
    """Map a norm before and after each block, from Gemma's names."""
    layer.norm("attn_norm", "input_layernorm", hidden)
    layer.norm("post_attention_norm", "post_attention_layernorm", hidden)
    layer.norm("ffn_norm", "pre_feedforward_layernorm", hidden)
    layer.norm("post_ffw_norm", "post_feedforward_layernorm", hidden)
