"""One module for each type that we can write, named after the type.

Each has `encode(values, out) -> bool`, over flat arrays of whole blocks. The values are finite; false means that
one of them is too large for the type.
"""
