"""What the rows of the families with an indexer share."""

# The test's text is 48 tokens long. With fewer heads, many scores would tie at zero.
INDEXED = {"q_lora_rank": 64, "index_n_heads": 16, "index_head_dim": 64, "index_topk": 32}


def _attend_to_all(model, config, real, **options):
    real(model, config.model_copy(update={"index_topk": 256}), **options)


DENSE_ATTENTION = {"mapping.blocks.indexer.set_sizes": _attend_to_all}
