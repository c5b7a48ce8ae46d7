"""Translate a command line of llama-quantize into a request. Nothing behind the command knows of its rules."""

import re
from pathlib import Path

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error, some
from gguf_tools.common.records import warning_fields
from gguf_tools.container.parts import part_path
from gguf_tools.options import RequantOptions, TypeOptions, files_named
from gguf_tools.planning.choose_types import choose_types
from gguf_tools.planning.model_spec import Choice, ModelSpec
from gguf_tools.planning.named_types import TypeRequest, by_flag, copied_types, patterns_of
from gguf_tools.planning.output_spec import OutputSpec
from gguf_tools.runtimes.targets import COPY, Target, target_named
from gguf_tools.tensors.names import EMBEDDINGS, OUTPUT, TOKEN_EMBEDDING
from gguf_tools.writing.report import Report

from ..opening.from_gguf import GgufSource
from ..pipeline.produce import produce
from ..pipeline.request import Request
from ..transforms import transform


def run_line(
    location: str, path: str | None, type_name: str, options: RequantOptions, *, allow_requantize: bool
) -> Report:
    """Do what `llama-quantize IN [OUT] TYPE` does. `type_name` is its own name for the type."""
    options.types.require_budget_for_its_types()
    if options.types.has_budget:
        raise Error("--target-size and --target-bpw pick the types themselves. Give one of them, and no TYPE.")
    source = GgufSource(location, options.reading)
    spec = transform(source.models()[0], options.reading).spec.with_warnings([])
    target = None if type_name == COPY else target_named(type_name, mix=True)
    known = len(spec.warnings)
    assigned = _named_types(spec, target, options.types)
    types = options.types.replace(
        tensor_types={}, tensor_type_file=None, types_from=None, output_tensor_type=None, token_embedding_type=None
    )
    name = f"ggml-model-{type_name}.gguf"
    if options.reading.keep_split and len(source.files) == 1:
        part = part_path(Path(path or source.files[0].with_name(name)), 0, 1)
        path, name = f"{part.parent}/", part.name
    output = OutputSpec(path, target, types, options.keys, options.splitting, name, assigned)
    if not (allow_requantize or options.run.dry_run):
        _refuse_requantizing(choose_types(spec, output, has_importance=bool(types.imatrix)))
    read = files_named(options.types)
    request = Request(location, options.reading, [output], options.calibration, options.run, read, options.ollama)
    (report,) = produce(request, source)
    return report.model_copy(update=warning_fields([*spec.warnings[known:], *report.diagnostics]))


def _refuse_requantizing(choice: Choice) -> None:
    encoded = [tensor.source for tensor in choice.values() if not tensor.copied]
    if formats := sorted({source.stored_as for source in encoded if source.is_quantized}):
        raise Error(
            f"The input has tensors in {some(formats)}, whose errors would add to the new ones. Start from 16-bit "
            "weights, or add --allow-requantize."
        )


def _named_types(spec: ModelSpec, target: Target | None, options: TypeOptions) -> dict[str, TypeRequest]:
    """The requests, with the patterns and the precedence of llama-quantize. What has no effect gets a warning."""
    if target is None:
        if options.names_tensor_types:
            text = "COPY changes no tensor, so the types for particular tensors have no effect."
            spec.warnings.append(note("no-effect", "COPY", text))
        return {}
    patterns = patterns_of(options)
    if patterns and not target.type.is_quantized:
        text = f"As in llama-quantize, --tensor-type has no effect with {target.name}. Use --type."
        spec.warnings.append(note("no-effect", "--tensor-type", text))
        patterns = {}
    requests: dict[str, TypeRequest] = {}
    for pattern, kind in patterns.items():
        for name in _searched(pattern, spec):
            requests.setdefault(name, by_flag(kind, "--tensor-type"))
    if kind_of_embedding := options.token_embedding_type:
        for name in spec.weights.keys() & EMBEDDINGS:
            if name == TOKEN_EMBEDDING or name not in requests:
                requests[name] = by_flag(kind_of_embedding, "--token-embedding-type")
    if kind_of_head := options.output_tensor_type:
        request = by_flag(kind_of_head, "--output-tensor-type")
        if OUTPUT in spec.weights:
            requests[OUTPUT] = request
        elif target.type.is_quantized and not options.pure:  # a tied head gets it from the mix's rules
            requests = dict.fromkeys(spec.weights.keys() & EMBEDDINGS, request) | requests
    if options.leave_output_tensor:
        requests.pop(OUTPUT, None)
    return copied_types(spec, options.types_from, requests) | requests


def _searched(pattern: str, spec: ModelSpec) -> list[str]:
    """The weights in whose names a regular expression is found. llama-quantize puts it in lower case first."""
    try:
        found = list(filter(re.compile(pattern.lower()).search, spec.weights))
    except re.error as error:
        raise Error(f"--tensor-type '{pattern:.200}' is no regular expression: {error}. Correct it.") from None
    if not found:
        text = f"--tensor-type '{pattern:.200}' matches no matmul weight or embedding."
        spec.warnings.append(note("no-effect", "--tensor-type", text))
    return found
