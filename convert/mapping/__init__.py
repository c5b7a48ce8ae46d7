"""What the families are written with: their configs, the builder, the checkpoint's weights, and shared blocks."""
