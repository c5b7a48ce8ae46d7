"""Which channel scales a LoRA adapter fits. llama.cpp applies it to any base of the right shapes, with no message.

Only scales matter. Beside a Hadamard-folded weight, llama.cpp gives the adapter the input as it was before rotation.
"""

import contextlib
from collections.abc import Iterable, Iterator

from ..common.errors import Error, some
from ..container.values import Metadata, value_at
from ..runtimes.transform_record import TransformRecord, read_record

# The digest of the scales of just those weights that the adapter changes. An adapter for unscaled weights has none.
SCALES_KEY = "hf2gguf.adapter.scales_digest"
_REFIT = "Convert the adapter again, with this base as lora2gguf's --text-model."


def scales_among(weights: Iterable[str], base: Metadata) -> TransformRecord:
    """What a base's record says of the scales of these weights. Raises `Error` if it is malformed."""
    scalings = (read_record(base) or TransformRecord()).scalings
    return TransformRecord({name: scalings[name] for name in weights if name in scalings})


def fitted_scales(adapter: Metadata, weights: Iterable[str], bases: Iterable[Metadata]) -> TransformRecord | None:
    """The scales that an adapter of these weights is fitted to, if any; None if they are those of none of the bases."""
    if SCALES_KEY not in adapter:
        return TransformRecord()
    weights = list(weights)
    for base in bases:
        with contextlib.suppress(Error):  # it is among that base's problems
            if (scales := scales_among(weights, base)).digest == value_at(adapter, SCALES_KEY):
                return scales
    return None


def scale_misfits(adapter: Metadata, weights: Iterable[str], base: Metadata) -> Iterator[str]:
    """Why an adapter of these weights would compute something else on this base than it was trained to."""
    try:
        scales = scales_among(weights, base)
    except Error as error:
        yield f"It is not known how the base's channels are scaled. {error}"
        return
    fitted_to = value_at(adapter, SCALES_KEY)
    if fitted_to == scales.digest:
        return
    if fitted_to is None:
        scaled = some(scales.scalings, 2)
        yield f"The base has scaled channels in {scaled}, and the adapter was made for the unscaled model. {_REFIT}"
    elif scales.digest is None:
        yield f"The adapter was fitted to a base with scaled channels, and this base's are not scaled. {_REFIT}"
    else:
        yield f"The adapter was fitted to other channel scales than the base has. {_REFIT}"
