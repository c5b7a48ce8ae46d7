"""What the manifest keeps of a file's matmuls: their types, and which of the FP4 ones are W4A4."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from gguf_tools.container.types import BY_NAME
from gguf_tools.container.values import Metadata
from gguf_tools.runtimes.backends import Shares, shares_of, token_work
from gguf_tools.runtimes.matmul_work import a4_share, work_of
from gguf_tools.tensors.names import layer_of, without_layer
from gguf_tools.writing.report import Report

from ..opening.loading import load
from .inputs import PinnedInputs
from .manifest import Fp4
from .producer import producer_of
from .release_file import ReleaseFile


def matmuls_of(
    file: ReleaseFile, report: Report, metadata: Metadata, inputs: PinnedInputs
) -> tuple[Shares, Fp4 | None]:
    """Of a file that has been written with these keys. Only a text model has activation precision."""
    shapes = {tensor.name: tuple(tensor.shape) for tensor in report.tensors}
    types = {tensor.name: BY_NAME[tensor.type] for tensor in report.tensors}
    work = token_work(metadata, shapes)
    shares = {op: {kind: round(it, 6) for kind, it in each.items()} for op, each in shares_of(work, types).items()}
    fp4 = [tensor for tensor in report.tensors if tensor.name in work and types[tensor.name].is_fp4]
    if not fp4 or file.role != "model":
        return shares, None
    tags, text = {tensor.name: bool(tensor.prec_a4) for tensor in fp4}, file.calibration.calibrate
    return shares, Fp4(
        w4a4=by_role(name for name in tags if tags[name]),
        w4a8=by_role(name for name in tags if not tags[name]),
        a4_share=round(a4_share(work_of(metadata, shapes), types, tags), 4),
        kept=sum(tensor.action == "kept" for tensor in fp4),
        encoded=sum(tensor.action != "kept" for tensor in fp4),
        producer=producer_of(load(inputs.source, inputs.opening)) if inputs.folder else None,
        text=Path(text).name if text else None,
    )


def by_role(names: Iterable[str]) -> dict[str, str]:
    """The layers of each role, as in `{"attn_q": "0-3, 7"}`. A tensor outside the layers has none."""
    layers: dict[str, list[int]] = defaultdict(list)
    for name in names:
        layer = layer_of(name)
        layers[without_layer(name).removesuffix(".weight")] += [] if layer is None else [layer]
    return {role: _ranges(layers[role]) for role in sorted(layers)}


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda it: it[1] - it[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
