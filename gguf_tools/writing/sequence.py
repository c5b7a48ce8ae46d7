"""Put the jobs of a run in the order of the stored bytes, so that those which need the same bytes are neighbours."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..planning.plan import PlannedTensor
from ..tensors.names import layer_of
from ..tensors.sources import Position, Source
from .jobs import Job, jobs_of


def jobs_for(tensors: Iterable[PlannedTensor]) -> Iterator[Job]:
    """The same jobs in the same order on every machine. The tensors of one source share their jobs."""
    forms: dict[Source, list[PlannedTensor]] = defaultdict(list)
    for tensor in tensors:
        forms[tensor.source].append(tensor)
    # A layer at a time, so that the first job does not wait until half a million are sorted.
    layers: dict[int | None, list[tuple[PlannedTensor, ...]]] = defaultdict(list)
    for group in forms.values():
        layers[layer_of(group[0].name)].append(tuple(group))
    for layer in layers.values():
        yield from sorted((job for group in layer for job in jobs_of(group)), key=_position)


def _position(job: Job) -> tuple[bool, Position]:
    """What is computed comes last: a new global scale is known once its weight has been read."""
    position = job.forms[0].source.position(job.start)
    return position is None, position or ("", 0)
