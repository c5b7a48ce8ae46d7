from ._row import Row
from ._settings import QWEN_MOE, YARN

ROWS = {
    "qwen3": Row({"head_dim": 64, "rope_parameters": YARN}),
    "qwen3_moe": Row(QWEN_MOE | {"norm_topk_prob": True}, refused=[{"norm_topk_prob": False}]),
}
