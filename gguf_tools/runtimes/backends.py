"""Which types of weights each back end of llama.cpp multiplies. It leaves the others in main memory, to the CPU.

This was read in the source of `READ_IN`, and not run; `make drift` reads it again. A record holds the most that a back
end takes on any device: Metal takes BF16 only on GPUs that have it, OpenCL most types of experts only on the newest
Adreno, and CANN only F32 and F16 on an Ascend 310P.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from ..common.records import Record
from ..container.types import BY_NAME, GgmlType
from ..container.values import Metadata
from ..tensors.names import OUTPUT, TOKEN_EMBEDDING, layer_of
from .architectures import architecture_of
from .builds import NOV_2026
from .matmul_work import work_of
from .matmuls import profiles_for

READ_IN = NOV_2026
Op: TypeAlias = Literal["MUL_MAT", "MUL_MAT_ID"]  # the second is that of stacked experts
Shares: TypeAlias = dict[Op, dict[str, float]]  # of the work, by the name of the weights' type


class Backend(NamedTuple):
    """The names of the types that its `supports_op` takes."""

    name: str
    dense: frozenset[str]
    experts: frozenset[str]
    fatal: frozenset[str] = frozenset()  # it takes these, but has no kernel for them, and so aborts

    def takes(self, op: Op) -> frozenset[str]:
        """The types for one operation."""
        return self.dense if op == "MUL_MAT" else self.experts


def _named(names: str) -> frozenset[str]:
    return frozenset(BY_NAME[name].name for name in names.split())


WEIGHT_TYPES = frozenset(name for name, kind in BY_NAME.items() if kind.file_type is not None)
_FP8, _TERNARY = _named("F8_E4M3"), _named("TQ1_0 TQ2_0")
_COMMON = _named("F32 F16 BF16 Q8_0 Q6_K Q5_1 Q5_0 Q5_K Q4_1 Q4_0 Q4_K MXFP4")
_CUDA = WEIGHT_TYPES - _TERNARY
_METAL = WEIGHT_TYPES - _named("F8_E4M3 NVFP4 TQ1_0")
_HEXAGON = _COMMON | _named("NVFP4 IQ4_NL Q3_K Q2_K IQ2_XXS Q2_0 Q1_0")

BACKENDS = (
    *(Backend(name, _CUDA, _CUDA) for name in ("CUDA", "HIP", "MUSA")),  # they compile one source
    Backend("Metal", _METAL, _METAL),
    Backend("Vulkan", WEIGHT_TYPES - _FP8, WEIGHT_TYPES - _FP8),
    Backend("SYCL", _CUDA, _CUDA, fatal=_FP8),
    Backend("OpenCL", _CUDA - _named("F8_E4M3 NVFP4"), _COMMON),
    Backend("WebGPU", _CUDA - _FP8, _CUDA - _named("F8_E4M3 Q2_0")),
    Backend("Hexagon", _HEXAGON, _HEXAGON),
    Backend("OpenVINO", _COMMON, _COMMON),
    Backend("CANN", _named("F32 F16 BF16 Q8_0 Q4_0"), _named("F32 F16 Q8_0 Q4_0")),
)


class BackendFit(Record):
    """What one back end of llama.cpp makes of a file's matmuls, by its source. An older device may take fewer."""

    name: str
    cpu_share: float = Field(description="The share of a generated token's matmul work that it leaves to the CPU.")
    cpu_types: list[str] = Field(description="The types of those weights.")
    fatal_types: list[str] = Field(description="The types on which it aborts.")


def token_work(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
    """The multiplications of each matmul weight for a generated token, which unlike a prompt's needs the head."""
    work, profiles = work_of(metadata, shapes), profiles_for(metadata, ())
    for name, shape in shapes.items():
        if layer_of(name) is None and any(profile.takes(name, shape) for profile in profiles):
            work[name] = math.prod(shape)
    if work and OUTPUT not in shapes and TOKEN_EMBEDDING in shapes and not architecture_of(metadata).is_encoder:
        work[TOKEN_EMBEDDING] = math.prod(shapes[TOKEN_EMBEDDING])
    return {name: each for name, each in work.items() if each > 0}


def shares_of(work: Mapping[str, float], types: Mapping[str, GgmlType]) -> Shares:
    """How that work is divided among the operations and types."""
    shares: Shares = {}
    total = sum(work.values())
    for name, each in work.items():
        by_type = shares.setdefault("MUL_MAT_ID" if name.endswith("exps.weight") else "MUL_MAT", {})
        by_type[types[name].name] = by_type.get(types[name].name, 0) + each / total
    return shares


def fits_of(shares: Shares) -> list[BackendFit]:
    """One for each back end; none for a file with no matmul."""
    parts = [(op, kind, share) for op, by_type in shares.items() for kind, share in by_type.items()]
    fits = []
    for backend in BACKENDS if parts else ():
        left = [(kind, share) for op, kind, share in parts if kind not in backend.takes(op)]
        fits.append(
            BackendFit(
                name=backend.name,
                cpu_share=round(sum(share for _, share in left), 6),
                cpu_types=sorted({kind for kind, _ in left}),
                fatal_types=sorted(backend.fatal.intersection(kind for _, kind, _ in parts)),
            )
        )
    return fits


def by_outcome(fits: Sequence[BackendFit]) -> dict[str, list[str]]:
    """The names of the back ends for each outcome in words, the best first."""
    groups = defaultdict(list)
    for fit in sorted(fits, key=lambda it: (bool(it.fatal_types), it.cpu_share)):
        if fit.fatal_types:
            outcome = f"aborts on {', '.join(fit.fatal_types)}"
        elif fit.cpu_types:
            outcome = f"{percent(fit.cpu_share)} on the CPU ({', '.join(fit.cpu_types)})"
        else:
            outcome = "all matmuls"
        groups[outcome].append(fit.name)
    return groups


def percent(share: float) -> str:
    """A share, which is not rounded to none or all."""
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 0.9999 else f"{share:.0%}"
