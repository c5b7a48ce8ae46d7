"""The GGUF file format: tensor types, metadata values, and the header."""
