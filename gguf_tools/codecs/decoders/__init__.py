"""One module for each type that the `gguf` package cannot decode, or decodes slowly; it does the rest.

Each has `decode(blocks) -> values`, over flat arrays of whole blocks.
"""
