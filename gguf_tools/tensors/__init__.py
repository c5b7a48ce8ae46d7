"""Tensors as lazy sources of rows, and the operations that rearrange them."""
