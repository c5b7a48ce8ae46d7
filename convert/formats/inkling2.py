"""Inkling 2 as it is published: NVFP4 or MXFP8 experts, which hf_quant_config.json lists in `parameter_groups`."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gguf_tools.storage.documents import Document, validated
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical
from ..checkpoint.raw import FLOATS
from .base import Format
from .keys import keys
from .layouts.fp8 import fp8
from .layouts.nvfp4 import nvfp4
from .module import StoredModule


class _Activations(Document):
    format: str


class _Group(Document):
    tensors: list[str]
    weight_transform: Literal["cast", "nvfp4_nearest", "mxfp8_nearest"]
    weight_scale_format: Literal["amax_denominator"] | None = None
    required_activation_quantization: _Activations | None = None


class _Section(Document):
    parameter_groups: list[_Group] = []


class _SideFile(Document):
    model: _Section = _Section()


class Inkling2Experts(Format):
    """Stacked experts, each tensor in the format of its group. All else is floats."""

    methods = ("inkling2",)
    side_files = ("hf_quant_config.json",)
    known_keys = keys("model.parameter_groups mtp")

    def __init__(self, config: dict[str, Any], side_config: dict[str, Any]) -> None:
        groups = validated(_SideFile, side_config, self.side_files[0]).model.parameter_groups
        # config.json names only the first layers' format, in ModelOpt's words, so it is not read.
        super().__init__({}, side_config)
        self._groups = {canonical(name): group for group in groups for name in group.tensors}

    def decode(self, module: StoredModule) -> Source:
        """The module's weight. Floats are taken whatever their group says, as a fine-tuned model may keep the file."""
        dtype = module.dtype("weight")
        if dtype in FLOATS:
            return module.floats()
        group = self._groups.get(module.key)
        if group is None or group.weight_transform == "cast":
            raise module.error(
                f"its weight is {dtype or 'missing'}, and {self.side_files[0]} does not list it as packed"
            )
        if group.weight_transform == "mxfp8_nearest":
            return fp8(module, "weight_scale", (1, 32))  # though `weight_block_shape` may say 32 by 32
        source = nvfp4(module, "weight", _global_scales(module), None, a4=False)
        activations = group.required_activation_quantization
        if source.packing and activations and activations.format == "nvfp4_e2m1":
            # It was trained with 4-bit activations that are scaled by token, so it needs no `input_scale` for them.
            return replace(source, packing=replace(source.packing, a4=True))
        return source


def _global_scales(module: StoredModule) -> tuple[float, ...]:
    with np.errstate(all="ignore"):
        largest, denominator = (
            np.array(module.scale(part), np.float32) for part in ("amax", "outer_scale_denominator")
        )
        scales = np.divide(largest, denominator)
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise module.error("its amax over its outer_scale_denominator is negative or not finite")
    return tuple(scales.tolist())
