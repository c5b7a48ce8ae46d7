"""Which tensors are matmul weights. It is an allow-list, because runtimes read other tensors as raw floats."""

import re

_ATTENTION = r"(cross_)?attn_(q|k|v|o|output|qkv|gate|q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)"
_FEED_FORWARD = r"ffn_(gate|up|down|gate_up)(_exps|_shexp|_chexps)?|ffn_latent_(up|down)"
_STATE_SPACE = r"ssm_(in|out)|shortconv\.(in|out)_proj"

_BY_RUNTIME = {
    "llama.cpp": rf"((enc|dec)\.)?blk\.\d+\.({_ATTENTION}|{_FEED_FORWARD}|{_STATE_SPACE})\.weight|output\.weight",
    "locate-anything.cpp": r"lm\.blk\.\d+\.(attn_[qkvo]|ffn_(gate|up|down))\.weight|lm\.output\.weight",
}
_MATMUL = re.compile("|".join(_BY_RUNTIME.values()))


def is_matmul_weight(name: str) -> bool:
    return _MATMUL.fullmatch(name) is not None
