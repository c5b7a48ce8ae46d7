"""Give the matmul weights of a GGUF file another type. This is `gguf-requant`."""

from typing import Unpack, overload

from gguf_tools.common.errors import Error, NothingToDo
from gguf_tools.options import PathLike, RequantOptions
from gguf_tools.options.declaration import naming, parse_options
from gguf_tools.options.keywords import RequantKeywords, SeveralTypes, Texts
from gguf_tools.options.validation import validated_options
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.runtimes.targets import Target, target_named
from gguf_tools.writing.report import Report

from ..pipeline.produce import produce
from ..pipeline.request import Request


@overload
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: str | None = None, **options: Unpack[RequantKeywords]
) -> Report: ...
@overload
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: SeveralTypes, **options: Unpack[RequantKeywords]
) -> list[Report]: ...
@overload
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: Texts | None, **options: Unpack[RequantKeywords]
) -> Report | list[Report]: ...
@validated_options(RequantOptions)
def requantize(
    source: PathLike, output: PathLike | None = None, *, type: Texts | None = None, **options: Unpack[RequantKeywords]
) -> Report | list[Report]:
    """Write a copy of the GGUF file `source` whose matmul weights are of `type`, and return a report of it.

    A list or a tuple of types gives a file and a report for each. `output` may hold `{ftype}` or be a folder; by
    default it is the source's name with the new type. The other keywords are the flags of `gguf-requant`. `progress`
    is called with the bytes written and the total, and `layer_progress` with the layers calibrated and their number.

    Raises `Error` if the input is refused or the writing fails. An earlier output is then left as it was.
    """
    parsed = parse_options(RequantOptions, options)
    types = parsed.types
    types.require_budget_for_its_types()
    if not type and not parsed.asks_for_a_change:
        if parsed.ollama.modelfile:
            raise Error("Give a type to quantize to. For a Modelfile alone, run gguf-edit IN.gguf --modelfile.")
        raise NothingToDo("Nothing to do. Give a type, or tags, keys or a split to change.")
    if types.has_budget and (type or (types.target_size and types.target_bpw)):
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no --type.")
    if parsed.calibration.calibrate and not (type or types.runs_the_model or types.names_tensor_types):
        raise NothingToDo("--calibrate has nothing to quantize. Give a type, --target-size or --target-bpw.")
    names = [type] if isinstance(type, str) else type or []
    with naming("type"):
        targets: list[Target | None] = [target_named(name, mix=types.mix) for name in names]
    outputs = [OutputSpec(output, target, types, parsed.keys, parsed.splitting) for target in targets or [None]]
    reports = produce(Request(source, parsed.reading, outputs, parsed.calibration, parsed.run, ollama=parsed.ollama))
    return reports[0] if type is None or isinstance(type, str) else reports
