"""What the architectures are written with: configs, the builder, RoPE, and the blocks that most families share."""
