"""Divide a release's files into as few rounds as the disk allows. All figures are in bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from .manifest import Role

# For what is not counted: the card, the records, and Xet's index of what it has sent.
_MARGIN_SHARE, _MARGIN_BYTES = 0.02, 1 << 18


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What it takes of the disk to bring one file up to date."""

    key: str
    role: Role
    size: int
    batch: int  # those of one batch are written together, and the batches in their order
    on_disk: int = 0  # what of its size is there already
    replaced: int = 0  # an earlier build, which goes when the batch is done
    scratch: int = 0  # while its batch is written
    shared_scratch: int = 0  # likewise, but the whole batch needs only the largest
    to_check: int = 0  # while it is checked
    to_check_alone: int = 0  # more, if no text model is beside it
    is_begun: bool = False  # by an earlier run


def peak_of(files: Sequence[Footprint]) -> int:
    """The most that these files add to the disk at any time, if they are built and checked in one round."""
    held = peak = 0
    for _, same in groupby(sorted(files, key=lambda it: it.batch), lambda it: it.batch):
        batch = list(same)
        held += sum(it.size - it.on_disk for it in batch)
        peak = max(peak, held + sum(it.scratch for it in batch) + max(it.shared_scratch for it in batch))
        held -= sum(it.replaced for it in batch)
    is_alone = not any(it.role == "model" for it in files)
    return max([peak, *(held + it.to_check + is_alone * it.to_check_alone for it in files)])


def with_margin(size: int) -> int:
    """The room in which so much fits with ease."""
    return size + int(size * _MARGIN_SHARE) + _MARGIN_BYTES


def next_round(files: Sequence[Footprint], room: int) -> list[Footprint]:
    """As many as fit, the largest first; or none, if no round is possible.

    What an earlier run began comes before all, since it takes room and may be what failed. A side file is checked
    with a text model, so it goes with one, and the last of those waits for it.
    """
    ordered = sorted(files, key=lambda it: (not it.is_begun, -it.size))
    models, sides = [it for it in ordered if it.role == "model"], [it for it in ordered if it.role != "model"]
    for first in models or sides:
        taken = [first, *sides] if models == [first] else [first]
        if peak_of(taken) > room:  # with no margin, since the round cannot be smaller
            continue
        for file in (*sides, *models):
            more = [*taken, file]
            strands_a_side_file = models and all(it in more for it in models) and not all(it in more for it in sides)
            if file not in taken and not strands_a_side_file and with_margin(peak_of(more)) <= room:
                taken = more
        return taken
    return []


def in_rounds(files: Sequence[Footprint], room: int) -> tuple[list[list[Footprint]], list[Footprint]]:
    """The rounds, if each one's files are removed before the next; and the files that are left for lack of room."""
    rounds, left = [], list(files)
    while taken := next_round(left, room):
        rounds.append(taken)
        left = [it for it in left if it not in taken]
        room += sum(it.on_disk for it in taken)
    return rounds, left
