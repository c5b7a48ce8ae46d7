"""Mistral Small 4, which llama.cpp loads and runs with the code of `deepseek2`."""

from . import deepseek2

ARCHITECTURE = deepseek2.ARCHITECTURE
