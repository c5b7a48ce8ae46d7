"""Give a GGUF file other keys or other parts, with its tensors as they are. This is `gguf-edit`."""
