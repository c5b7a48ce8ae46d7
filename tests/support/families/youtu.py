from ._row import Row
from ._settings import LATENT

ROWS = {"youtu": Row(LATENT | {"q_lora_rank": 64, "tie_word_embeddings": True}, refused=[{"rope_interleave": False}])}
