from ._row import Row

ROWS = {
    "starcoder2": Row({"tie_word_embeddings": True}),
}
