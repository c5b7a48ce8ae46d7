"""Parts of a tiny config for the models with Mamba layers."""

MAMBA2_HYBRID = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 32, "mamba_chunk_size": 16}
# With no attention, `tiny.SHAPE` would state sizes that the model does not have.
MAMBA_STACK = {
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "num_key_value_heads": None,
    "max_position_embeddings": 1 << 20,
}
