"""Run a checkpoint with transformers' own layers, one layer at a time. It needs the `torch` extra."""

from gguf_tools.common.extras import require_extra

require_extra("torch", "torch", "transformers", "greenlet")
