"""MiniMax-M3."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=(
        "attention.layer_norm_rms_epsilon",
        "expert_feed_forward_length",
        "expert_shared_count",
        "expert_gating_func",
        "attention.indexer.head_count",
        "attention.indexer.key_length",
        "attention.indexer.top_k",
        "attention.indexer.block_size",
        "attention.indexer.local_blocks",
    ),
    applies_scales=True,
    needs_flash_attention=True,
    takes_fused_qkv=True,
    gives_layer_inputs=True,
)
