"""Use a model's own activations to quantize it better. It needs the `torch` extra."""

from .. import running  # noqa: F401 - it says so if the extra is missing
