"""auto-round's variant of NVFP4: E2M1 codes, an unsigned E5M3 scale for each group, and no global scale."""

from dataclasses import dataclass

import numpy as np

from gguf_tools.codecs.minifloats import E2M1
from gguf_tools.common.arrays import Floats
from gguf_tools.tensors.sources import Source

from ...checkpoint.raw import RawTensor
from ..module import StoredModule
from .codes import FromCodes

# E5M3 is the upper end of a float16, without its sign. Of the top exponent's codes, only the last is NaN.
_SCALES = (np.arange(256, dtype=np.uint16) << 7).view(np.float16).astype(np.float32)
_SCALES[248:] = np.append(2 * _SCALES[240:247], np.nan)


def fp4_e5m3(module: StoredModule, group: int) -> Source:
    """The module's weight, decoded. Raises `Error` if its parts do not have the shapes that the config implies."""
    outer, inputs = module.shape[:-1], module.inputs
    if group <= 0 or inputs % group or inputs % 2:
        raise module.error(f"groups of {group} do not divide its rows of {inputs}")
    codes = module.part("weight_packed", "U8", (*outer, inputs // 2))
    return _Fp4E5m3(
        origin=codes.name,
        shape=module.shape,
        stored_as="FP4/E5M3",
        why_decoded="its group scales are E5M3, and NVFP4's are E4M3",
        codes=codes,
        scales=module.part("weight_scale", "U8", (*outer, inputs // group)),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Fp4E5m3(FromCodes):
    scales: RawTensor

    def floats(self, start: int, stop: int) -> Floats:
        """Each code's value, times the scale of its group."""
        pairs, scales = self.codes.rows(start, stop), _SCALES[self.scales.rows(start, stop)]
        groups = E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1)].reshape(*scales.shape, -1)
        values: Floats = (groups * scales[..., None]).reshape(stop - start, -1)
        return values
