"""Convert a checkpoint. This is `hf2gguf`."""

from typing import Literal, Unpack, overload

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike
from gguf_tools.options.declaration import naming, parse_options
from gguf_tools.options.keywords import SeveralTypes, Texts
from gguf_tools.options.validation import validated_options
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.runtimes.targets import targets_named
from gguf_tools.writing.report import Report

from ..opening.in_memory import LoadedModel, LoadedTokenizer
from ..options import ConvertOptions
from ..pipeline.request import Request
from .keywords import ConvertKeywords
from .sources import produce_from


@overload
def convert(
    source: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: str = "auto",
    with_mmproj: Literal[False] = False,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[ConvertKeywords],
) -> Report: ...
@overload
def convert(
    source: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: SeveralTypes,
    with_mmproj: bool = False,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[ConvertKeywords],
) -> list[Report]: ...
@overload
def convert(
    source: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: Texts = "auto",
    with_mmproj: Literal[True],
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[ConvertKeywords],
) -> list[Report]: ...
@overload
def convert(
    source: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: Texts = "auto",
    with_mmproj: bool = False,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[ConvertKeywords],
) -> Report | list[Report]: ...
@validated_options(ConvertOptions)
def convert(
    source: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: Texts = "auto",
    with_mmproj: bool = False,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[ConvertKeywords],
) -> Report | list[Report]:
    """Convert the checkpoint `source`, a folder or a Hub id, to a GGUF file, and return a report of it.

    `source` may also be a transformers or PEFT model in memory, with its `tokenizer` or processor. The file then
    computes what the model does now, with its active adapters merged. The model is neither changed nor copied.

    A list or a tuple of types gives a file and a report for each. `with_mmproj` gives a list too, the projector last.
    `output` may hold `{ftype}` or be a folder; by default the file is named after the model. The other keywords are
    the flags of `hf2gguf`. `progress` is called with the bytes written and the total, and `layer_progress` with the
    layers calibrated and their number.

    Raises `Error` if the input is refused or the writing fails. An earlier output is then left as it was.
    """
    parsed = parse_options(ConvertOptions, {**options, "with_mmproj": with_mmproj})
    parsed.types.require_budget_for_its_types()
    with naming("outtype"):
        targets = targets_named([outtype] if isinstance(outtype, str) else outtype, mix=parsed.types.mix)
    if parsed.types.has_budget and (targets != [None] or (parsed.types.target_size and parsed.types.target_bpw)):
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no --outtype.")
    outputs = [OutputSpec(output, target, parsed.types, parsed.keys, parsed.splitting) for target in targets]
    reports = produce_from(
        source, tokenizer, Request("", parsed.reading, outputs, parsed.calibration, parsed.run, ollama=parsed.ollama)
    )
    return reports[0] if isinstance(outtype, str) and not with_mmproj else reports
