"""Qwen2-VL, Qwen2.5-VL and Qwen2.5-Omni."""

from ..architecture import Architecture

ARCHITECTURE = Architecture(
    own_keys=("rope.dimension_sections",),
    applies_scales=True,
    has_uniform_layers=True,
    takes_fused_qkv=True,
)
