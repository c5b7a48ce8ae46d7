"""Rebuild the checkpoint that a GGUF file stands for, so that the layer runner can run it.

No family has code for this. A config is guessed from the file's keys, and is right once the family's own mapping gives
the file's keys and tensors from it. The mapping's operations are then undone. It needs the `torch` extra.
"""

from .. import running  # noqa: F401 - it says so if the extra is missing
