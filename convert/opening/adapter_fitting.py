"""Fit an adapter to one GGUF file of its base, which `--transform` may have scaled.

Where the file holds R·W·S for diagonal R and S, the update B·A must become (R·B)·(A·S).
"""

from collections.abc import Iterator
from dataclasses import replace

from gguf_tools.checking.adapter import planned_misfits
from gguf_tools.checking.adapter_scales import SCALES_KEY, scales_among
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.container.parts import GgufModel
from gguf_tools.container.values import natural
from gguf_tools.planning.model_spec import ModelSpec
from gguf_tools.planning.transformed_spec import transformed_spec
from gguf_tools.runtimes import adapters
from gguf_tools.runtimes.architectures import NAME_KEY, architecture_name
from gguf_tools.runtimes.hyperparameters import effective_hyperparameters
from gguf_tools.runtimes.transform_record import Scaling, TransformRecord, record_faults
from gguf_tools.tensors.names import TOKEN_EMBEDDING, in_other_layouts

from ..mapping.builder import Model

# Others, such as RoPE's, may have been edited on purpose.
_SIZES = ("block_count", "embedding_length", "attention.head_count", "attention.head_count_kv", "expert_count")


def fitted(adapter: ModelSpec, base: Model, text: GgufModel) -> ModelSpec:
    """The adapter as it must be for `text`. Raises `Error` if that is no file of `base` that it can be applied to."""
    label = f"--text-model {text.paths[0]}"
    raise_all(label, list(record_faults(text.metadata, {name: it.shape for name, it in text.tensors.items()})))
    shapes = {tensor.name: tensor.source.shape for tensor in adapter.tensors}
    weights = adapters.pairs_of(shapes)
    scales = scales_among(weights, text.metadata)
    metadata = adapter.metadata | ({SCALES_KEY: natural(scales.digest)} if scales.digest else {})
    if other := next(_other_model(base, text), None):
        raise Error(f"{label} is not the adapter's base: {other}. Give a file of that base.")
    lacking = [name for name in weights if name not in text.tensors]
    if fused := [name for name in lacking if text.tensors.keys() & in_other_layouts(name)]:
        raise Error(f"{label} holds {some(fused, 2)} in a fused tensor. Convert the base without the --fuse flags.")
    if problems := list(planned_misfits(metadata, shapes, text)):
        raise Error(f"{label} does not take the adapter. {problems[0]} Give a file that does, or merge the adapter.")

    of_factors = dict(pair for name, scaling in scales.scalings.items() for pair in _of_factors(name, scaling))
    return replace(transformed_spec(adapter, TransformRecord(of_factors)), metadata=metadata)  # a record is a model's


def _other_model(base: Model, text: GgufModel) -> Iterator[str]:
    """What shows that a file is of another model. A fine-tune with the same sizes cannot be told from the base."""
    if architecture_name(text.metadata) != base.architecture:
        yield f"its architecture is {architecture_name(text.metadata)}, not {base.architecture}"
    found = effective_hyperparameters(text.metadata)
    wanted = effective_hyperparameters(base.keys | {NAME_KEY: natural(base.architecture)})
    for key in _SIZES:
        if found.get(key) != wanted.get(key):
            yield f"its {key} is {found.get(key)!r:.60}, not {wanted.get(key)!r:.60}"


def _of_factors(name: str, scaling: Scaling) -> Iterator[tuple[str, Scaling]]:
    """A weight's scales as those of its A and B. The rows of an embedding's B stand for its columns."""
    if name == TOKEN_EMBEDDING:
        a, b = Scaling(rows=scaling.rows), Scaling(rows=scaling.columns)
    else:
        a, b = Scaling(columns=scaling.columns), Scaling(rows=scaling.rows)
    for suffix, own in ((adapters.A_SUFFIX, a), (adapters.B_SUFFIX, b)):
        if own.columns is not None or own.rows is not None:
            yield name + suffix, own
