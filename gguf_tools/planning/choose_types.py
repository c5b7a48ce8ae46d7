"""Give each weight its type. Both commands come here, with the file that they would write if no type were asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..codecs import encodable_type
from ..common.errors import Error, raise_all
from ..common.patterns import matching
from ..container import types
from ..container.types import GgmlType
from ..container.values import Metadata
from ..options import Fallback, WriteOptions, type_patterns
from ..runtimes.targets import Target
from ..storage.documents import read_text
from ..storage.inputs import InputFile
from ..tensors.sources import Source
from .mix_types import EMBEDDINGS, OUTPUT, mix_types
from .plan import ALREADY, PlannedTensor, planned

_NEAREST = {
    types.Q2_K: types.Q4_0,
    types.Q3_K: types.Q4_0,
    types.Q4_K: types.Q5_0,
    types.Q5_K: types.Q5_1,
    types.IQ4_XS: types.IQ4_NL,
    types.NVFP4: types.IQ4_NL,
}


@dataclass(frozen=True)
class Weight:
    """A matmul weight or an embedding, which an option may give another type."""

    source: Source  # of its true values
    scales: tuple[str, ...] = ()  # the tensors that go away when it is encoded anew
    follows_type: bool = True  # whether a plain type applies to it
    follows_mix: bool = True
    is_locked: bool = False  # not even a type for this very tensor applies


@dataclass(frozen=True)
class Draft:
    metadata: Metadata
    tensors: list[PlannedTensor]
    weights: Mapping[str, Weight]
    warnings: list[str] = field(default_factory=list)
    version: int = 3
    part_of: Mapping[str, int] | None = None  # each tensor's part, if the output is to be split as the input is


def named_types(draft: Draft, options: WriteOptions) -> dict[str, tuple[GgmlType, str]]:
    """The types that options give to particular tensors, each with its option."""
    patterns = dict(options.get("tensor_types") or {})
    if file := options.get("tensor_type_file"):
        lines = read_text(InputFile.at(Path(file))).splitlines()
        listed = type_patterns(entry for line in lines for entry in line.partition("#")[0].split())
        patterns |= {pattern: kind for pattern, kind in listed.items() if pattern not in patterns}
    named: dict[str, tuple[GgmlType, str]] = {}
    for pattern, kind in reversed(patterns.items()):
        chosen = matching("--tensor-type", pattern, draft.weights, "matmul weight or embedding")
        named |= dict.fromkeys(chosen, (encodable_type(kind), "--tensor-type"))
    heads = [OUTPUT, f"lm.{OUTPUT}"] if {OUTPUT, f"lm.{OUTPUT}"} & draft.weights.keys() else list(EMBEDDINGS[:1])
    for option, asked, names in (
        ("--output-tensor-type", options.get("output_tensor_type"), heads),  # a tied head is the embedding
        ("--token-embedding-type", options.get("token_embedding_type"), EMBEDDINGS),
    ):
        if asked:
            if not draft.weights.keys() & names:
                raise Error(f"{option} is for {names[0]}, which this model lacks. Leave it out.")
            named |= dict.fromkeys(draft.weights.keys() & names, (encodable_type(asked), option))
    return named


def retyped(
    draft: Draft,
    target: Target | None,
    named: Mapping[str, tuple[GgmlType, str]],
    options: WriteOptions,
    *,
    has_importance: bool,
) -> dict[str, PlannedTensor]:
    """The plan of each weight that is given a type."""
    weights, is_mix = draft.weights, target is not None and target.is_mix
    wanted: dict[str, tuple[GgmlType, str]] = {}
    if target and is_mix:
        shapes = {name: weight.source.shape for name, weight in weights.items()}
        kinds = mix_types(target, draft.metadata, shapes, has_importance=has_importance, pure=bool(options.get("pure")))
        wanted = {name: (kind, f"the {target.name} mix") for name, kind in kinds.items() if weights[name].follows_mix}
    elif target:
        wanted = {name: (target.type, f"asked for {target.name}") for name, it in weights.items() if it.follows_type}
    if options.get("leave_output_tensor"):
        wanted = {name: it for name, it in wanted.items() if name.removeprefix("lm.") != OUTPUT}
    wanted |= named

    fallback: Fallback = options.get("fallback") or ("nearest" if is_mix else "q8_0")
    defaults = {tensor.name: tensor for tensor in draft.tensors}
    fitted = {
        name: _fitted(defaults[name], weights[name].source, *wanted[name], fallback, is_mix)
        for name in weights
        if name in wanted and not weights[name].is_locked
    }
    if fallback == "error":
        misfits = [tensor for name, tensor in fitted.items() if tensor.source.row_length % wanted[name][0].block]
        raise_all("The model", [f"{it.name}: {it.reason}. Use --fallback nearest, or --tensor-type." for it in misfits])
    return fitted


def _fitted(
    default: PlannedTensor, source: Source, wanted: GgmlType, reason: str, fallback: Fallback, is_mix: bool
) -> PlannedTensor:
    length = source.row_length
    if default.copied and default.type == wanted:
        return default if default.reason.startswith("exact") else replace(default, reason=ALREADY)
    if length % wanted.block == 0:
        return planned(default.name, source, wanted, default.reason if default.reason.startswith("decoded") else reason)
    reason = f"{wanted.name} blocks of {wanted.block} do not divide rows of {length}"
    second = _NEAREST.get(wanted, types.Q8_0) if fallback == "nearest" else types.Q8_0
    if length % second.block == 0 or is_mix:
        return planned(default.name, source, types.F16 if length % second.block else second, reason, "fallback")
    return replace(default, action="kept" if default.copied else "fallback", reason=reason)
