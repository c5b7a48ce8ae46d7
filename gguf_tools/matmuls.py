"""Which tensors are matmul weights. It is an allow-list, because runtimes read other tensors as raw floats."""

import re

_ATTENTION = r"(cross_)?attn_(q|k|v|o|output|qkv|qkv_gate|gate|q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)"
_FEED_FORWARD = r"ffn_(gate|up|down|gate_up)(_exps|_shexp|_chexps)?|ffn_latent_(up|down)"
_STATE_SPACE = r"ssm_(in|out|alpha|beta|ba|beta_alpha)|shortconv\.(in|out)_proj"
_OTHERS = r"inp_gate|proj|nextn\.(eh_proj|shared_head_head)"
_IN_LAYER = "|".join((_ATTENTION, _FEED_FORWARD, _STATE_SPACE, _OTHERS))

_BY_RUNTIME = {
    "llama.cpp": rf"((enc|dec)\.)?blk\.\d+\.({_IN_LAYER})\.weight|(output|per_layer_model_proj)\.weight",
    "locate-anything.cpp": r"lm\.blk\.\d+\.(attn_[qkvo]|ffn_(gate|up|down))\.weight|lm\.output\.weight",
}
_MATMUL = re.compile("|".join(_BY_RUNTIME.values()))


def is_matmul_weight(name: str) -> bool:
    return _MATMUL.fullmatch(name) is not None
