from ._row import Row, unchanged
from ._settings import LLAMA3, QWEN_MOE, SHARED, YARN

ROWS = {
    "qwen2": Row(
        {"rope_parameters": YARN},
        left_out={"mapping.blocks.rope._add_yarn": unchanged},
        refused=[{"rope_parameters": LLAMA3}],
    ),
    "qwen2_moe": Row(QWEN_MOE | SHARED | {"tie_word_embeddings": True}, peer_differs=r"^output\."),
}
