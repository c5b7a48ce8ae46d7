"""Mistral Small 4, which llama.cpp loads and runs with the code of `deepseek2`."""

from dataclasses import replace

from . import deepseek2

ARCHITECTURE = replace(deepseek2.ARCHITECTURE, runs_mtp=False)
