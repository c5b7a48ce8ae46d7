"""Say what a GGUF file holds, what is wrong with it, and how it differs from another."""
