from .. import tiny
from ._row import Row, unchanged
from ._settings import LOCAL

_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "original_max_position_embeddings": 4096,
    "long_factor": [1 + i / 2 for i in range(16)],
    "short_factor": [1 + i / 9 for i in range(16)],
    "long_mscale": 1.3,
    "short_mscale": 1.3,
}
# With no jitter, no two experts count as tied.
_SETTINGS = LOCAL | {
    "attention_bias": True,
    "lm_head_bias": True,
    "router_jitter_noise": 0.0,
    "max_position_embeddings": 16384,
    "rope_parameters": _LONG_ROPE,
}


def _build_with_a_mean_of_zero(folder, settings):
    """llama.cpp's norms subtract no mean, so the second half of the residual stream is made the first's negative."""

    def mirror(tensors):
        for name, tensor in tensors.items():
            if any(part in name for part in ("embed_tokens", "o_proj", ".w2.")):
                first, second = tensor.chunk(2, dim=-1 if "embed_tokens" in name else 0)
                second.copy_(-first)

    tiny.edit_tensors(tiny.build(folder, "phimoe", **settings), mirror)
    tiny.edit_json(folder / "config.json", architectures=["PhiMoEForCausalLM"])  # as published


ROWS = {
    "phimoe": Row(
        _SETTINGS,
        build=_build_with_a_mean_of_zero,
        peer_differs="ffn_gate_inp|ffn_down_exps|sliding_window|attn_factor",
        left_out={"architectures.phimoe._flattened": unchanged, "architectures.phimoe._doubled": unchanged},
        refused=[
            {"lm_head_bias": False},
            {"num_experts_per_tok": 1},
            {"rope_parameters": _LONG_ROPE | {"long_mscale": 2}},
        ],
    ),
}
