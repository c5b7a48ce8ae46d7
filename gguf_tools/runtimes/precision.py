"""Activation precision tags. False bars a weight's matmul from 4-bit activations; an unlisted weight may use them."""

from collections.abc import Mapping, Sequence

from ..common.errors import Error
from ..common.patterns import matching
from ..container.values import Kind, Metadata, array
from ..planning.plan import PlannedTensor

NAMES_KEY = "general.tensor_extra.name"
PREC_A4_KEY = "general.tensor_extra.prec_a4"


def read_tags(metadata: Metadata) -> dict[str, bool]:
    names, flags = metadata.get(NAMES_KEY), metadata.get(PREC_A4_KEY)
    if names is None and flags is None:
        return {}
    if names is None or flags is None:
        fault = f"{NAMES_KEY if names is None else PREC_A4_KEY} is missing"
    elif not names.is_array_of(Kind.STRING) or not flags.is_array_of(Kind.BOOL):
        fault = f"{NAMES_KEY} must be an array of strings, and {PREC_A4_KEY} one of bools"
    elif len(listed := names.decode()) != len(allowed := flags.decode()):
        fault = f"{NAMES_KEY} has {len(listed)} entries, but {PREC_A4_KEY} has {len(allowed)}"
    else:
        # As in llama.cpp, one false entry bars a name that is listed twice.
        return dict(sorted(zip(listed, allowed, strict=True), key=lambda entry: not entry[1]))
    raise Error(f"The activation precision tags are malformed: {fault}. Convert the model again.")


def overridden(
    tags: Mapping[str, bool], overrides: Mapping[str, bool], tensors: Sequence[PlannedTensor]
) -> dict[str, bool]:
    """Apply `--prec-a4` to the FP4 tensors, in order, so that a later pattern wins."""
    result = dict(tags)
    fp4 = {tensor.name for tensor in tensors if tensor.type.is_fp4}
    for pattern, allowed in overrides.items():
        chosen = matching("--prec-a4", pattern, [tensor.name for tensor in tensors]) & fp4
        if not chosen:
            raise Error(
                f"--prec-a4 '{pattern}' matches no tensor that is written as FP4, and only those take the tag. "
                "See each tensor's type with --dry-run."
            )
        for name in chosen:
            if not allowed:
                result[name] = False
            elif result.get(name) is False:
                del result[name]
    return result


def write_tags(metadata: Metadata, tags: Mapping[str, bool]) -> None:
    if tags:
        metadata[NAMES_KEY] = array(Kind.STRING, sorted(tags))
        metadata[PREC_A4_KEY] = array(Kind.BOOL, [tags[name] for name in sorted(tags)])
    else:
        metadata.pop(NAMES_KEY, None)
        metadata.pop(PREC_A4_KEY, None)
