"""Inkling 2 with a loop over its middle layers."""

from dataclasses import replace

from .inkling2 import ARCHITECTURE as _WITHOUT_LOOP

ARCHITECTURE = replace(
    _WITHOUT_LOOP,
    key_defaults={**_WITHOUT_LOOP.key_defaults, "loop.varying": False},
    own_keys=(*_WITHOUT_LOOP.own_keys, "loop.start", "loop.end", "loop.count", "loop.gate_rank"),
    counts_loop_passes=True,
)
