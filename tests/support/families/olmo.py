from ._row import Row, unchanged
from ._settings import SLIDING, YARN, rope_by_kind

ROWS = {
    "olmo2": Row({"tie_word_embeddings": True}, peer_differs=r"^output\."),
    "olmo3": Row(
        SLIDING | {"rope_parameters": rope_by_kind(YARN | {"attention_factor": 1.3}, 1000.0)},
        peer_differs="yarn_attn_factor|freq_base_swa",
        left_out={"mapping.blocks.attention.set_sliding_window": unchanged},
    ),
}
