"""Convert a LoRA adapter to a GGUF file of its own. This is `lora2gguf`."""

from typing import Unpack, overload

from gguf_tools.common.errors import Error
from gguf_tools.options import PathLike
from gguf_tools.options.declaration import parse_options
from gguf_tools.options.keywords import SeveralTypes, Texts
from gguf_tools.options.validation import validated_options
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.runtimes.targets import targets_named
from gguf_tools.writing.report import Report

from ..opening.in_memory import LoadedModel, LoadedTokenizer
from ..options import ADAPTER_TYPES, LoraOptions
from ..pipeline.request import Request
from .keywords import LoraKeywords
from .sources import produce_from


@overload
def convert_adapter(
    adapter: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: str = "f32",
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[LoraKeywords],
) -> Report: ...
@overload
def convert_adapter(
    adapter: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: SeveralTypes,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[LoraKeywords],
) -> list[Report]: ...
@overload
def convert_adapter(
    adapter: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: Texts,
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[LoraKeywords],
) -> Report | list[Report]: ...
@validated_options(LoraOptions)
def convert_adapter(
    adapter: PathLike | LoadedModel,
    output: PathLike | None = None,
    *,
    outtype: Texts = "f32",
    tokenizer: LoadedTokenizer | None = None,
    **options: Unpack[LoraKeywords],
) -> Report | list[Report]:
    """Convert a PEFT LoRA adapter, a folder or a Hub id, to a GGUF file for llama.cpp's `--lora`, and return a report.

    `adapter` may also be a model in memory, whose active adapters are written as one. Its `tokenizer`, if given, is
    checked for tokens that the base lacks.

    Only the config of `base` is read; by default the base is the model that the adapter names. `output` may hold
    `{ftype}` or be a folder; by default the file is named after the adapter. A list or a tuple of types gives a file
    and a report for each. The other keywords are the flags of `lora2gguf`, and `progress`, which is called with the
    bytes written and the total. With `text_model`, the adapter is fitted to the channel scales of that GGUF file.

    Raises `Error` if llama.cpp would not compute what PEFT does, or the writing fails. An earlier output is then left
    as it was.
    """
    parsed = parse_options(LoraOptions, options)
    kinds = [outtype] if isinstance(outtype, str) else outtype
    for kind in kinds:
        if kind.lower() not in ADAPTER_TYPES:
            raise Error(f"outtype: An adapter is not written as '{kind}'. Give one of {', '.join(ADAPTER_TYPES)}.")
    outputs = [OutputSpec(output, target) for target in targets_named(kinds)]
    reports = produce_from(adapter, tokenizer, Request("", parsed.reading, outputs, run=parsed.run))
    return reports[0] if isinstance(outtype, str) else reports
