"""Activation precision tags. False holds an FP4 weight's matmul to W4A8; an unlisted weight may run as W4A4.

True means the same as no tag to llama.cpp. We write it where W4A4 was chosen, so that lost tags can be told from that.
"""

from collections.abc import Mapping

from ..common.errors import Error
from ..common.patterns import matching
from ..container.types import GgmlType
from ..container.values import Kind, Metadata, array

NAMES_KEY = "general.tensor_extra.name"
PREC_A4_KEY = "general.tensor_extra.prec_a4"


def read_tags(metadata: Metadata) -> dict[str, bool]:
    """The tag of each tensor that has one. Raises `Error` if llama.cpp would refuse the two keys."""
    names, flags = metadata.get(NAMES_KEY), metadata.get(PREC_A4_KEY)
    if names is None and flags is None:
        return {}
    if names is None or flags is None:
        raise _malformed(f"{NAMES_KEY if names is None else PREC_A4_KEY} is missing")
    if not names.is_array_of(Kind.STRING) or not flags.is_array_of(Kind.BOOL):
        raise _malformed(f"{NAMES_KEY} must be an array of strings, and {PREC_A4_KEY} one of bools")
    if names.length != flags.length:
        raise _malformed(f"{NAMES_KEY} has {names.length} entries, but {PREC_A4_KEY} has {flags.length}")
    tags: dict[str, bool] = {}
    for name, allowed in zip(names.decode(), flags.decode(), strict=True):
        # As in llama.cpp, one false entry decides for a name that is listed twice.
        tags[name] = allowed and tags.get(name, True)
    return tags


def _malformed(fault: str) -> Error:
    return Error(f"The activation precision tags are malformed: {fault}. Convert the model again.")


def overridden(
    tags: Mapping[str, bool], overrides: Mapping[str, bool], tensors: Mapping[str, GgmlType]
) -> dict[str, bool]:
    """The tags once the patterns of `--prec-a4` are applied in order, so that a later one wins.

    Raises `Error` for a pattern that matches no FP4 tensor.
    """
    result = dict(tags)
    for pattern, allowed in overrides.items():
        chosen = [name for name in matching("--prec-a4", pattern, tensors) if tensors[name].is_fp4]
        if not chosen:
            raise Error(
                f"--prec-a4 '{pattern}' matches no tensor that is written as FP4, and only those take the tag. "
                "See each tensor's type with --dry-run."
            )
        result |= {name: allowed for name in chosen if not allowed or name in result}
    return result


def write_tags(metadata: Metadata, tags: Mapping[str, bool]) -> None:
    """Replace the two keys in `metadata`, or remove them if there is no tag."""
    if tags:
        names = sorted(tags)
        metadata[NAMES_KEY] = array(Kind.STRING, names)
        metadata[PREC_A4_KEY] = array(Kind.BOOL, [tags[name] for name in names])
    else:
        metadata.pop(NAMES_KEY, None)
        metadata.pop(PREC_A4_KEY, None)
