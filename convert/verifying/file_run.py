"""Run a file's own weights in its source's model, with the activations rounded as llama.cpp rounds them.

The file's transform is undone in the weights, and done again around each rounding, so the source's model needs no
change. Neither is the file's architecture guessed, as it must be where there is no source.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gguf_tools.codecs.coding import can_decode
from gguf_tools.container.parts import GgufModel
from gguf_tools.runtimes.transform_record import Scaling, TransformRecord, powers_of_two
from gguf_tools.tensors.elementwise import scale_rows
from gguf_tools.tensors.input_transform import InputTransform, transformed
from gguf_tools.tensors.inverse import Inverse
from gguf_tools.tensors.lineage import origins_of
from gguf_tools.tensors.names import OUTPUT, TOKEN_EMBEDDING, in_other_layouts
from gguf_tools.tensors.sources import Source

from ..measuring.prepared import Prepared
from ..opening.mapped import SourceModel
from ..running.activation_rounding import ActivationRounding, Matmul
from ..running.parameters import find_parameter
from ..running.runner import LayerRunner
from ..running.sites import Site
from .contents import contents_of_file
from .pairing import Pair, paired
from .reference import original_of
from .transform import parts_of, replayed


@dataclass(frozen=True)
class FileRun:
    """For a file's logits, give `runner.outputs_in_pieces` any batches, and the hook that `rounding` makes."""

    runner: LayerRunner
    matmuls: Mapping[str, Matmul]  # by the file's name of each quantized weight, with 4 bits if it is FP4
    stand_ins: list[str]  # quantized tensors whose mapping cannot be undone, so that the source's values are run

    @property
    def fp4(self) -> list[str]:
        """The weights that can be run as W4A4."""
        return [name for name, matmul in self.matmuls.items() if matmul.kind]

    def rounding(self, w4a4: Collection[str]) -> ActivationRounding:
        """4-bit activations for these FP4 weights, and 8-bit ones for all other quantized weights."""
        return ActivationRounding(it if name in w4a4 else it.with_8_bits for name, it in self.matmuls.items())


def file_run(file: GgufModel, source: Prepared) -> FileRun:
    """Prepare a file that was made from `source`. Raises `Error` if its recorded transform does not fit that."""
    original = original_of(source.model)
    pairs, _ = paired(contents_of_file(file), original.tensors, original.metadata)
    pairs = {name: it for name, it in pairs.items() if it.found.source.rows and _is_readable(it)}
    _, _, record = replayed(file.metadata, original.metadata, pairs)

    own, runner = source.model.source, source.runner
    taken = {it.source for it in own.taken.values()}
    in_body, in_head = Inverse(taken), Inverse(taken)  # a tied head may be written again, in another type
    for name, pair in pairs.items():
        values = _untransformed(name, _values_of(pair), record)
        (in_head if name == OUTPUT else in_body).learn(pair.expected.source, values)
    body, head = _holding(own, in_head.values | in_body.values), _holding(own, in_body.values | in_head.values)
    parameters = {
        name: find_parameter(name, parameter.shape, head if name == runner.model.head_name else body)
        for name, parameter in runner.parameters.items()
    }
    unknown = taken - in_body.values.keys() - in_head.values.keys()
    quantized = {name: it.expected.source for name, it in pairs.items() if it.found.source.is_quantized}
    stand_ins = [name for name, it in quantized.items() if not unknown.isdisjoint(origins_of(it, taken))]
    return FileRun(LayerRunner(own, runner.device, parameters), _matmuls(file, source, pairs, record), stand_ins)


def _is_readable(pair: Pair) -> bool:
    return pair.found.type is not None and can_decode(pair.found.type)


def _values_of(pair: Pair) -> Source:
    """The file's weight times its `.scale`, but for any part of that which is a parameter of the model."""
    found, own_scale = pair.found, pair.expected.scale
    if found.scale is None:
        return found.source
    scale = found.scale if own_scale is None else found.scale / np.where(own_scale == 0, 1, own_scale)
    return scale_rows(found.source, np.repeat(scale, found.source.matrix_rows))


def _untransformed(name: str, values: Source, record: TransformRecord) -> Source:
    columns, rows = record.input_transform(name, values.row_length), record.scalings.get(name, Scaling()).rows
    if columns and columns.block_size > 1:
        values = transformed(values, InputTransform(np.ones_like(columns.scales[:1]), columns.block_size))
    if columns is None and rows is None:
        return values
    undone = InputTransform(np.reciprocal(columns.scales)) if columns else None
    return transformed(values, undone, None if rows is None else powers_of_two(-rows))


def _holding(model: SourceModel, values: Mapping[Source, Source]) -> SourceModel:
    taken = {name: replace(it, source=values.get(it.source, it.source)) for name, it in model.taken.items()}
    return replace(model, taken=taken)


def _matmuls(
    file: GgufModel, source: Prepared, pairs: Mapping[str, Pair], record: TransformRecord
) -> dict[str, Matmul]:
    sites = dict(source.sites_with_head)
    if OUTPUT in pairs and TOKEN_EMBEDDING in sites:
        sites[OUTPUT] = sites.pop(TOKEN_EMBEDDING)
    matmuls = {}
    for name, tensor in file.tensors.items():
        if tensor.type.block == 1:  # floats, FP8 among them, take unrounded activations
            continue
        parts = {part: site for part in parts_of(name, pairs) if (site := _site_of(part, sites))}
        if parts:  # a fused weight is several in transformers, which have one input
            part, site = next(iter(parts.items()))
            _, *beside = dict.fromkeys(parameter for it in parts.values() for parameter in it.parameters)
            kind, transform = (
                tensor.type if tensor.type.is_fp4 else None,
                record.input_transform(part, tensor.shape[-1]),
            )
            matmuls[name] = Matmul(replace(site, beside=tuple(beside)), kind, transform)
    return matmuls


def _site_of(name: str, sites: Mapping[str, Site]) -> Site | None:
    """That of the weight, or of the source's fused weight that it is a part of."""
    site = next((sites[each] for each in (name, *in_other_layouts(name)) if each in sites), None)
    return site if site and site.is_multiplied else None
