"""The library side of gguf-requant."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, overload

from .codecs.coding import can_decode
from .common.errors import Error
from .common.patterns import layer_patterns, matching
from .container.parts import GgufModel, read_model, whole_path
from .options import PathLike, WriteOptions, check_options
from .pipeline import Choice, Order, choose, produce
from .planning.choose_types import Draft, Weight
from .planning.mix_types import is_embedding
from .planning.plan import ALREADY, kept
from .runtimes.matmuls import profiles_for
from .runtimes.targets import target_named
from .storage.outputs import fill_template, names_folder
from .tensors.from_gguf import scale_names, sources_of, with_scale
from .writing.report import Report

_TYPE_IN_NAME = re.compile(
    r"[-_.](b?f16|f32|fp16|[it]?q\d(_[a-z0-9]{1,3}){1,2}|(nv|mx)fp4(_moe)?|f8_e4m3)$", re.IGNORECASE
)
_OTHER_WORK = ("prec_a4", "override_kv", "split_max_size", "split_max_tensors", "no_tensor_first_split")
_NAMED_TYPES = ("tensor_types", "tensor_type_file", "output_tensor_type", "token_embedding_type")


class RequantOptions(WriteOptions, total=False):
    include: Sequence[str]
    keep: Sequence[str]
    keep_quantized: bool
    keep_split: bool
    profiles: Sequence[PathLike]


@overload
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: str | None = None, **options: Unpack[RequantOptions]
) -> Report: ...
@overload
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: list[str], **options: Unpack[RequantOptions]
) -> list[Report]: ...
def requantize(
    source: PathLike,
    output: PathLike | None = None,
    *,
    type: str | list[str] | None = None,
    **options: Unpack[RequantOptions],
) -> Report | list[Report]:
    """Write a copy of a GGUF file whose matmul weights are of `type`. Raises `Error` if it cannot.

    The arguments are the options of `gguf-requant`. A list of types gives a file and a report for each.
    """
    started = time.perf_counter()
    check_options(options, RequantOptions)
    asks_types = bool(type or any(map(options.get, _NAMED_TYPES)))
    if not asks_types and not any(map(options.get, _OTHER_WORK)):
        raise Error("Nothing to do. Give a type, or tags, keys or a split to change.")
    names = [type] if isinstance(type, str) else type
    targets = [target_named(name, mix=bool(options.get("mix"))) for name in names or []]
    model = read_model(path := Path(source))
    whole = whole_path(path) if len(model.parts) > 1 else path

    def path_for(label: str | None) -> Path:
        if output is not None and not names_folder(output):
            return fill_template(Path(output), label or "GGUF")
        name = f"{_TYPE_IN_NAME.sub('', whole.stem)}-{label}.gguf" if targets else f"{whole.stem}-edited.gguf"
        return Path(output or path.parent) / name

    draft = _draft(model, options)
    order = Order(str(path), model.paths, [*targets] or [None], path_for, options, started)
    choices = choose(draft, order)
    if asks_types:
        _require_work(model, draft, choices)
    reports = produce(draft, order, choices)
    return reports if isinstance(type, list) else reports[0]


def _matching_any(option: str, patterns: Sequence[str], model: GgufModel) -> set[str]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    return {name for pattern in listed for name in matching(option, pattern, model.tensors)}


def _draft(model: GgufModel, options: RequantOptions) -> Draft:
    sources, profiles = sources_of(*model.parts), profiles_for(model.metadata, options.get("profiles", ()))
    included = _matching_any("--include", options.get("include", ()), model)
    excluded = _matching_any("--keep", options.get("keep", ()), model)
    tensors, weights = [], {}
    for name, source in sources.items():
        is_matmul = name in included or any(profile.takes(name, source.shape) for profile in profiles)
        reason = "no type asked for it" if is_matmul else "not a matmul weight"
        if is_matmul or is_embedding(name):
            if len(source.shape) < 2 or 0 in source.shape:
                reason = "not a matrix"
            elif not can_decode(source.packing.type):
                reason = f"{source.stored_as} holds no weights"
            else:
                is_held = options.get("keep_quantized") and source.is_quantized
                lock = "--keep" if name in excluded else "--keep-quantized" if is_held else None
                scales, reason = tuple(scale_names(source)), lock or reason
                weights[name] = Weight(
                    with_scale(source, sources), scales, follows_type=is_matmul, is_locked=bool(lock)
                )
        tensors.append(kept(name, source, reason))
    parts = {tensor.name: index for index, part in enumerate(model.parts) for tensor in part.header.tensors}
    if options.get("keep_split") and (options.get("split_max_size") or options.get("split_max_tensors")):
        raise Error("--keep-split and --split-max-* contradict each other. Give one.")
    return Draft(
        model.metadata,
        tensors,
        weights,
        [],
        model.parts[0].header.version,
        parts if options.get("keep_split") else None,
    )


def _require_work(model: GgufModel, draft: Draft, choices: list[Choice]) -> None:
    chosen = [
        tensor
        for choice in choices
        for tensor in choice.values()
        if tensor.action != "kept" or tensor.reason == ALREADY
    ]
    if chosen:
        if all(tensor.copied for tensor in chosen):
            draft.warnings.append("Every chosen tensor already has its type, so no weight changes.")
        return
    matrices = [choices[0].get(tensor.name, tensor) for tensor in draft.tensors if len(tensor.source.shape) >= 2]
    if not matrices:
        raise Error(f"{model.paths[0]} holds no matrix to quantize. Give a file with a model's weights.")
    rows = list(dict.fromkeys(f"{layer_patterns([it.name])[0]}  ({it.type.name}; {it.reason})" for it in matrices))
    listing = "\n  ".join(rows[:40] + ([f"and {len(rows) - 40} more"] if len(rows) > 40 else []))
    raise Error(
        f"No tensor of {model.paths[0]} was chosen. Choose with --include PATTERN or --profile, or relax --keep and "
        f"--keep-quantized. The candidates are:\n  {listing}"
    )
