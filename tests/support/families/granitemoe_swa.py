from ._row import Row
from ._settings import GRANITE, LOCAL, SLIDING

ROWS = {
    "granitemoe_swa": Row(GRANITE | LOCAL | SLIDING | {"shared_intermediate_size": 64, "tie_word_embeddings": True})
}
