from ._row import Row
from ._settings import QWEN_MOE, SHARED, SLIDING

ROWS = {"kolibri1": Row(QWEN_MOE | SHARED | SLIDING | {"head_dim": 48})}
