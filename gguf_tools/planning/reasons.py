"""Why a tensor has its type. Code goes by the cause; the sentence is only for showing."""

from dataclasses import dataclass
from enum import Enum, StrEnum


class Action(StrEnum):
    """What happens to a tensor, as the report counts it."""

    QUANTIZED = "quantized"  # encoded as asked
    FALLBACK = "fallback"  # encoded as another type
    KEPT = "kept"  # its values are unchanged, but for any transform


class Cause(Enum):
    """Each value is a sentence, with `{}` where the details go."""

    NOT_A_MATMUL = "not a matmul weight"
    NOT_A_MATRIX = "not a matrix"
    NOT_WEIGHTS = "{} holds no weights"
    NO_TYPE_ASKED = "no type asked for it"
    READ_AS_F32 = "llama.cpp reads it as F32"
    INDICES = "llama.cpp reads it as I32"
    SCALE = "a scale of its weight"
    GUARD = "it changes nothing, and keeps an older llama.cpp from loading a model that it would get wrong"
    STORED_IN_16_BITS = "16 bits, as stored"
    DEFAULT_16_BITS = "16 bits by default"
    REPACKED = "exact: its codes are repacked"
    DECODED = "decoded: {}"
    TRANSFORMED = "it keeps its type, and is transformed"
    ALREADY = "it has that type already"
    PLAIN_TYPE = "asked for {}"
    MIX = "the {} mix"
    OPTION = "{}"
    TIED_HEAD = "it is the head too, and older builds of llama.cpp abort on a tied head of NVFP4"
    NOT_TERNARY = "an embedding or a head that is not ternary stays in 16 bits"
    MTP_SCALE = "llama.cpp refuses a scale in an MTP layer, so the scale is folded in"
    NO_SCALE = "llama.cpp would apply no scale to it, and without one {} loses small values"
    UNCOVERED = "{} needs an importance matrix, and none covers this tensor"
    MISFIT = "{} blocks of {} do not divide rows of {}"


@dataclass(frozen=True)
class Reason:
    """A cause with its details. `str()` gives the sentence."""

    cause: Cause
    details: tuple[object, ...] = ()

    def __str__(self) -> str:
        return self.cause.value.format(*self.details)
