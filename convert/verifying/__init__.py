"""Run a GGUF file in llama.cpp, and compare it with its source. It needs the `verify` extra."""

from gguf_tools.common.extras import require_extra

require_extra("verify", "llama_cpp")
