"""The library side of gguf-check."""
