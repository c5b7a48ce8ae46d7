from ._row import Row
from ._settings import ROUTED, TRAILING_MTP

ROWS = {
    "glm4": Row({"head_dim": 48}),
    "glm4_moe": Row(
        ROUTED | {"head_dim": 48, "use_qk_norm": True, "attention_bias": True, "num_nextn_predict_layers": 0},
        mtp=TRAILING_MTP,
    ),
}
