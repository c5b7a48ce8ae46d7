"""What the records of several architectures with latent or sparse attention share."""

LATENT_KEYS = ("attention.layer_norm_rms_epsilon", "attention.q_lora_rank", "attention.kv_lora_rank")
HEAD_SIZE_KEYS = ("attention.key_length_mla", "attention.value_length_mla")
EXPERT_KEYS = ("expert_feed_forward_length", "expert_shared_count")
INDEXER_KEYS = ("attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k")
INDEXER_MATMULS = ("indexer.attn_q_b.weight", "indexer.attn_k.weight", "indexer.proj.weight")
