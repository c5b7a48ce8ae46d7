"""A job makes the bytes of a few rows of one source, in every form that any output wants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..codecs.coding import all_finite, decode, encode, is_finite, load_encoders
from ..codecs.gptq import Factor, encode_gptq, factorize, group_width
from ..common.arrays import Bf16, Bytes, Floats
from ..common.errors import Error
from ..container import types
from ..planning.importance import column_weights
from ..planning.plan import PlannedTensor
from ..storage.range_cache import reads_in_stored_order
from ..tensors.input_transform import hadamard
from ..tensors.names import layer_of
from ..tensors.sources import Position, Source, row_spans

_DAMPING = 0.3  # of a typical column's importance; the mean would be that of a few outliers


@dataclass(frozen=True)
class Job:
    """Rows `start` to `stop` of the source that all `forms` share. It is pure and picklable.

    Blocks never span rows, so the bytes do not depend on how rows are grouped.
    """

    forms: tuple[PlannedTensor, ...]
    start: int
    stop: int
    # The weights of the columns, by the tensor's name, in a job that was sent to another machine.
    carried_weights: dict[str, Floats] = field(default_factory=dict, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled job carries its row of the importance matrix, so that a worker needs no path to that file."""
        weights = {tensor.name: row for tensor in self.forms if (row := self._weights(tensor)) is not None}
        forms = tuple(replace(tensor, importance=None) for tensor in self.forms)
        return Job, (forms, self.start, self.stop, weights)

    def _weights(self, tensor: PlannedTensor) -> Floats | None:
        if tensor.importance:
            return _weights_of(tensor.importance, self.start // tensor.source.matrix_rows)
        return self.carried_weights.get(tensor.name) if tensor.type.is_quantized else None

    @property
    def position(self) -> Position | None:
        """Where its rows are stored. Jobs with the same position read the same bytes."""
        return self.forms[0].source.position(self.start)

    @property
    def result_bytes(self) -> int:
        """The size of all that it returns."""
        row_bytes = sum(tensor.type.bytes_for(tensor.source.row_length) for tensor in self.forms)
        return (self.stop - self.start) * row_bytes

    def __call__(self) -> list[Bytes]:
        """The blocks of each form. Raises `Error` for a value that is not finite, or too large for its type."""
        with reads_in_stored_order():
            return self._pieces()

    def _pieces(self) -> list[Bytes]:
        values = None
        matrix = self.start // self.forms[0].source.matrix_rows
        # First, since measuring a scale reads the whole matrix, and caches it for its jobs.
        divisors = [tensor.divisors[matrix] if tensor.divisors else None for tensor in self.forms]
        pieces = []
        for tensor, divisor in zip(self.forms, divisors, strict=True):
            if tensor.copied or tensor.encoded:
                pieces.append(self._copy(tensor))
                continue
            if values is None:
                values = self._values(tensor.source)
            scaled = np.asarray(values / np.float32(divisor), np.float32) if divisor else values
            weights = self._weights(tensor)
            if weights is not None and tensor.rotated_block > 1:
                pieces.append(_encode_rotated(tensor, np.asarray(scaled, np.float32), weights))
            else:
                pieces.append(encode_rows(tensor, scaled, weights))
        return pieces

    def _values(self, source: Source) -> Floats | Bf16:
        if _is_read_as_bf16(self.forms):
            return source.blocks(self.start, self.stop).view(np.uint16)
        with np.errstate(all="ignore"):
            return source.floats(self.start, self.stop)

    def _copy(self, tensor: PlannedTensor) -> Bytes:
        blocks = (tensor.encoded or tensor.source).blocks(self.start, self.stop)
        if not is_finite(tensor.type, blocks):
            raise _not_finite(tensor)
        return blocks


@lru_cache(maxsize=16)
def _weights_of(importance: Source, matrix: int) -> Floats | None:
    """The jobs of one matrix come together, and share these."""
    return column_weights(importance.floats(matrix, matrix + 1)[0])


def _is_read_as_bf16(forms: tuple[PlannedTensor, ...]) -> bool:
    """Whether the encoders can take the source's own words, which spares widening them first."""
    packing = forms[0].source.packing
    is_bf16 = packing is not None and packing.type == types.BF16 and packing.scale is None
    return is_bf16 and not any(tensor.divisors or tensor.rotated_block > 1 for tensor in forms)


def jobs_for(tensors: Iterable[PlannedTensor]) -> Iterator[Job]:
    """The jobs in the order of the stored bytes, so that those which need the same bytes are neighbours.

    They are the same, in the same order, on every machine. The tensors of one source share their jobs.
    """
    # A layer at a time, so that the first job does not wait until half a million are sorted.
    layers: dict[int | None, list[tuple[PlannedTensor, ...]]] = defaultdict(list)
    for group in _by_source(tensors):
        layers[layer_of(group[0].name)].append(group)
    for layer in layers.values():
        yield from sorted((job for group in layer for job in _jobs_of(group)), key=_position)


def load_kernels(tensors: Iterable[PlannedTensor], threads: int) -> None:
    """Load the encoders that the jobs will need, so that a first run compiles them on all its cores."""
    uses = {
        (tensor.type, _is_read_as_bf16(forms), bool(tensor.importance))
        for forms in _by_source(tensors)
        for tensor in forms
        if tensor.type.block > 1 and not (tensor.copied or tensor.encoded or tensor.rotated_block > 1)
    }
    if len(uses) > 1:  # the narrowest types take the longest, so they begin
        load_encoders(sorted(uses, key=lambda use: use[0].size / use[0].block), threads)


def _by_source(tensors: Iterable[PlannedTensor]) -> list[tuple[PlannedTensor, ...]]:
    forms: dict[Source, list[PlannedTensor]] = defaultdict(list)
    for tensor in tensors:
        forms[tensor.source].append(tensor)
    return list(map(tuple, forms.values()))


def _position(job: Job) -> tuple[bool, Position]:
    """What is computed comes last: a new global scale is known once its weight has been read."""
    position = job.position
    return position is None, position or ("", 0)


def _jobs_of(forms: tuple[PlannedTensor, ...]) -> list[Job]:
    """Cut the source that all `forms` share into jobs."""
    held_as = forms[0].type if all(tensor.copied for tensor in forms) else types.F32
    if held_as == types.F32 and _is_read_as_bf16(forms):
        held_as = types.BF16
    by_matrix = any(tensor.importance or tensor.divisors for tensor in forms)
    return [Job(forms, start, stop) for start, stop in row_spans(forms[0].source, held_as, by_matrix=by_matrix)]


def encode_rows(tensor: PlannedTensor, values: Floats | Bf16, weights: Floats | None) -> Bytes:
    """Encode rows as the tensor's type, as `coding.encode` does. Raises `Error`, naming the tensor, if it cannot."""
    try:
        return encode(tensor.type, values, weights)
    except OverflowError:
        raise unfit(tensor, values) from None


def _encode_rotated(tensor: PlannedTensor, values: Floats, weights: Floats) -> Bytes:
    """A rotation turns the importance matrix into a Hessian with an even diagonal, which only GPTQ can use."""
    factors = _rotated_factors(weights.tobytes(), tensor.rotated_block, tensor.type.block, group_width(tensor.type))
    try:
        return encode_gptq(tensor.type, values, factors)
    except OverflowError:
        raise unfit(tensor, values) from None


@lru_cache(maxsize=8)
def _rotated_factors(weights: bytes, block_size: int, least_span: int, width: int) -> list[Factor]:
    """Of H·diag(weights)·H, span by span. The key is the values, so that a cluster's jobs share them too."""
    damped = np.frombuffer(weights, np.float32).astype(np.float64).reshape(-1, block_size) + _DAMPING
    blocks, places = np.divmod(np.arange(max(block_size, least_span)), block_size)
    # Within a block, an element of that product depends only on the XOR of its row and its column.
    elements = (hadamard(damped, block_size) / np.sqrt(block_size)).reshape(-1, len(places))
    where, is_within = blocks * block_size + (places[:, None] ^ places), blocks[:, None] == blocks
    return [factorize(own[where] * is_within, width) for own in elements]


def unfit(tensor: PlannedTensor, values: Floats | Bf16) -> Error:
    """The error for rows that the tensor's encoder has refused."""
    values = decode(types.BF16, values.view(np.uint8)) if values.dtype == np.uint16 else values.astype(np.float32)
    if not all_finite(values):
        return _not_finite(tensor)
    wider = "f32" if tensor.type == types.BF16 else "bf16"
    return Error(
        f"{_name(tensor)} holds {np.abs(values).max():.3g}, which is too large for {tensor.type.name}. "
        f"Use --outtype {wider} (in gguf-requant: --type {wider})."
    )


def _name(tensor: PlannedTensor) -> str:
    return tensor.name if tensor.name == tensor.source.origin else f"{tensor.source.origin} ({tensor.name})"


def _not_finite(tensor: PlannedTensor) -> Error:
    return Error(
        f"{_name(tensor)} holds NaN or infinity, so the model would give garbage. "
        "Download the source again, or export it again from a sound checkpoint."
    )
