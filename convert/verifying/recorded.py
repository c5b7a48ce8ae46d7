"""The source's outputs on a chunk, as a .npy file that is written and read a few tokens at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error
from gguf_tools.common.system_errors import cause_and_remedy

from .measures import state_measures, token_measures


def record(path: Path, tokens: int, pieces: Iterable[Floats]) -> None:
    """Write pieces of rows, one row for each of the `tokens`. Raises `Error` if the disk fails."""
    try:
        with path.open("wb") as file:
            for piece in pieces:
                if not file.tell():
                    header = {"descr": "<f4", "fortran_order": False, "shape": (tokens, piece.shape[1])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(np.ascontiguousarray(piece, "<f4").data)
    except OSError as error:
        raise Error(f"Cannot keep the source's outputs in {path.parent}: {cause_and_remedy(error)}") from error


def last_of(pieces: Iterable[Floats], *, is_encoder: bool) -> Floats:
    """The row of the last token, or all of an encoder's rows."""
    return np.concatenate(list(pieces)) if is_encoder else np.array(deque(pieces, 1)[0][-1])


def compared(path: Path, pieces: Iterable[Floats], chunk: list[int], *, is_encoder: bool = False) -> Iterator[Floats]:
    """The `token_measures` of each piece against the recorded rows, or an encoder's `state_measures`."""
    start = 0
    for found in pieces:
        stop = start + len(found)
        expected = np.load(path, mmap_mode="r")[start:stop]  # mapped anew, so that rows do not stay in memory
        if found.shape != expected.shape:
            raise ValueError(
                f"the file gives {found.shape[1]} values for each token, and the source {expected.shape[1]}"
            )
        following = chunk[start + 1 : stop + 1]
        yield state_measures(expected, found) if is_encoder else token_measures(expected, found, following)
        start = stop
