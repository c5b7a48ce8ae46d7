from ._row import Row
from ._settings import YARN

ROWS = {"arcee": Row({"head_dim": 48, "rope_parameters": YARN}, refused=[{"mlp_bias": True}])}
