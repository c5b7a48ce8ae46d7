"""Which weights llama.cpp multiplies by their `.scale`. For any other, the scale must be folded into the values."""

import re

_ATTENTION = r"attn_(q|k|v|output|qkv|gate)"
_FEED_FORWARD = r"ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
_OTHERS = r"ssm_(in|out|alpha|beta)|nextn\.(eh_proj|shared_head_head)"
_LOADED = re.compile(rf"(blk\.\d+\.({_ATTENTION}|{_FEED_FORWARD}|{_OTHERS})|output)\.weight")
_LOADED_AND_IGNORED = {
    "deepseek2": re.compile(r"(blk\.\d+\.attn_q|output)\.weight"),
}


def applies_scale(architecture: str | None, weight: str) -> bool:
    ignored = _LOADED_AND_IGNORED.get(architecture or "")
    return _LOADED.fullmatch(weight) is not None and not (ignored and ignored.fullmatch(weight))
