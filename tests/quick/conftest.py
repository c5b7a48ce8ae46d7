"""The quick tier: tests that need no compiler, llama.cpp, torch, transformers or network. `make quick` runs it."""

import pytest


@pytest.fixture(autouse=True)
def _as_in_a_plain_install(without_extras):
    """So that a test that needs an extra also fails on a machine that has it."""
