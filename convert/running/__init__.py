"""Run a checkpoint with transformers' own layers, one layer at a time. It needs the `torch` extra."""

from gguf_tools.common.extras import require_extra
from gguf_tools.common.steps import log_step

require_extra("torch", "torch", "transformers", "greenlet")
log_step("Loading PyTorch and transformers")
