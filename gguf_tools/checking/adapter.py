"""What llama.cpp would refuse, abort on or pass over in a LoRA adapter's file."""

import math
from collections.abc import Iterator, Mapping

from ..common.errors import some
from ..container.parts import GgufModel
from ..container.values import Kind, Metadata
from ..runtimes import adapters, hadamard
from ..runtimes.architectures import NAME_KEY, architecture_name, architecture_of
from ..tensors.names import OUTPUT, TOKEN_EMBEDDING
from .adapter_scales import SCALES_KEY, scale_misfits


def adapter_faults(model: GgufModel) -> list[str]:
    """The problems of an adapter that show without its base. Any other file has none."""
    is_marked = adapters.is_adapter(model.metadata)
    if not is_marked and not _is_unmarked_adapter(model):
        return []
    faults = [] if is_marked else ["The file holds a LoRA's tensors, but general.type is not 'adapter'."]
    if len(model.parts) > 1:
        faults.append("The adapter is split, and llama.cpp reads only the part that it is given.")
    return [*faults, *_keys(model.metadata), *_tensors(model)]


def misfits(adapter: GgufModel, base: GgufModel) -> Iterator[str]:
    """Why llama.cpp cannot apply an adapter to this base. `adapter_faults` has what is wrong with any base."""
    return planned_misfits(adapter.metadata, {name: it.shape for name, it in adapter.tensors.items()}, base)


def planned_misfits(keys: Metadata, shapes: Mapping[str, tuple[int, ...]], base: GgufModel) -> Iterator[str]:
    """The `misfits` of an adapter that has these keys and tensors, and need not have been written."""
    ours, theirs = architecture_name(keys), architecture_name(base.metadata)
    if ours != theirs:
        yield f"The adapter is for the architecture {ours}, and the base is a {theirs}."
        return
    pairs = adapters.pairs_of(shapes)
    for name, (a, b) in pairs.items():
        weight, shape = base.tensors.get(name), _updated_shape(name, a, b)
        if weight is None:
            yield f"The adapter changes {name}, which the base lacks."
        elif shape and _without_leading_ones(weight.shape) != _without_leading_ones(shape):
            yield f"The adapter's update of {name} has the shape {list(shape)}, and the base's {list(weight.shape)}."
        elif name == TOKEN_EMBEDDING and OUTPUT not in base.tensors and adapters.needs_own_head(ours or ""):
            yield f"llama.cpp aborts on an adapter for {name}, since that is also the base's head."
        elif name == TOKEN_EMBEDDING and f"{hadamard.KEY_PREFIX}inverse_weight_names" in base.metadata:
            yield f"llama.cpp refuses an adapter for {name}, since the base stores that with a Hadamard rotation."
    yield from scale_misfits(keys, pairs, base.metadata)


def _is_unmarked_adapter(model: GgufModel) -> bool:
    """Other runtimes' files state no architecture, and a model may have a few tensors with such names of its own."""
    names = [name for name in model.tensors if not name.endswith(adapters.SKIPPED_SUFFIX)]
    return NAME_KEY in model.metadata and bool(names) and all(map(adapters.is_factor, names))


def _keys(metadata: Metadata) -> Iterator[str]:
    if NAME_KEY not in metadata:
        yield f"{NAME_KEY} is missing."
    kind = metadata.get(adapters.TYPE_KEY)
    if kind is None or kind.decode() != "lora":
        yield f"{adapters.TYPE_KEY} is not 'lora'."
    alpha = metadata.get(adapters.ALPHA_KEY)
    if alpha and (alpha.kind != Kind.FLOAT32 or math.isinf(alpha.decode())):
        yield f"{adapters.ALPHA_KEY} is not a finite F32."
    tokens = metadata.get(adapters.INVOCATION_KEY)
    if tokens and not tokens.is_array_of(Kind.UINT32):
        yield f"{adapters.INVOCATION_KEY} is not an array of U32."
    if SCALES_KEY in metadata and metadata[SCALES_KEY].kind != Kind.STRING:
        yield f"{SCALES_KEY} is not a string."


def _tensors(model: GgufModel) -> Iterator[str]:
    pairs = adapters.pairs_of(model.tensors)
    factors = [name for name in model.tensors if adapters.is_factor(name)]
    others = [name for name in model.tensors if not adapters.is_factor(name)]
    if not factors:
        yield "The adapter has no lora_a or lora_b tensor."
    if skipped := [name for name in others if name.endswith(adapters.SKIPPED_SUFFIX)]:
        yield f"llama.cpp passes over the norms in an adapter: {some(skipped)}."
    if foreign := [name for name in others if name not in skipped]:
        yield f"llama.cpp refuses tensors that are neither lora_a nor lora_b: {some(foreign)}."
    if halves := [name for name in factors if name.rpartition(".")[0] not in pairs]:
        yield f"These lack the other tensor of their pair: {some(halves)}."
    for name, (a, b) in pairs.items():
        if _updated_shape(name, a.shape, b.shape) is None:
            yield f"The lora_a and lora_b of {name} are {list(a.shape)} and {list(b.shape)}, which are no pair."
    if architecture_of(model.metadata).is_recorded:
        architecture = architecture_name(model.metadata) or ""
        if ignored := [name for name in pairs if not adapters.is_applied(architecture, name)]:
            yield f"llama.cpp's {architecture} architecture does not apply the updates of {some(ignored)}."


def _updated_shape(name: str, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of the weight that a pair is for; None if the two cannot be multiplied."""
    if min(len(a), len(b)) < 2 or a[:-2] != b[:-2] or 0 in a + b:
        return None
    if name == TOKEN_EMBEDDING:
        return (*a[:-1], b[-2]) if a[-1] == b[-1] else None
    return (*b[:-1], a[-1]) if a[-2] == b[-1] else None


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not tell a vector from a matrix of one row."""
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape
