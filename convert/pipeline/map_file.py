"""The types that a budget has picked, as a ModelOpt `quantized_layers` map. It is written beside the output."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error, some
from gguf_tools.common.version import tool_version
from gguf_tools.container import types
from gguf_tools.container.parts import whole_path
from gguf_tools.options import TypeOptions
from gguf_tools.planning.plan import Plan
from gguf_tools.runtimes.precision import read_tags
from gguf_tools.storage.digests import digest_of_json
from gguf_tools.storage.documents import read_object
from gguf_tools.storage.inputs import InputFile
from gguf_tools.storage.outputs import write_text
from gguf_tools.storage.targets import check_target

from .algorithms import MIXED, NAMES, Precision

_NVFP4_GROUP = 16
_EXPERTS = re.compile(r".*\.experts(?=\.)")


def has_map_file(options: TypeOptions) -> bool:
    """Whether a budget is held to types that ModelOpt has names for."""
    named = all(Precision(kind) in NAMES for kind in options.budget_types if kind.is_quantized)
    return options.has_budget and bool(options.budget_types) and named


def map_path(output: Path) -> Path:
    """Where the map of an output goes."""
    return whole_path(output).with_suffix(".quantized_layers.json")


def check_map_file(output: Path, inputs: Sequence[Path], *, overwrite: bool) -> None:
    """Raise `Error` if the map of an output would replace an input, or somebody's own file."""
    path = map_path(output)
    check_target(path, inputs)
    if path.exists() and not overwrite and not _is_as_written(path):
        raise Error(
            f"{path} was not named as an output, and is not the map of an earlier {output.name} as it was written. "
            "Choose another output name, move it away, or add --overwrite to replace it."
        )


def _is_as_written(path: Path) -> bool:
    with contextlib.suppress(Error, KeyError, TypeError):
        content = read_object(InputFile.at(path))
        return bool(content["producer"]["sha256"] == digest_of_json(content["quantization"]))
    return False


def write_map_file(output: Path, plan: Plan, modules: Mapping[str, list[str]]) -> Diagnostic | None:
    """Write it in the shape of hf_quant_config.json, or say why no map can describe the file."""
    tags = read_tags(plan.metadata)
    found: dict[str, Precision | None] = {}
    unsaid = []
    for tensor in (tensor for tensor in plan.tensors if tensor.name in modules):
        own = Precision(tensor.type, tensor.type.is_fp4 and tags.get(tensor.name, True))
        for module in modules[tensor.name]:
            algorithm = own if own.type.is_quantized else None
            other = found.setdefault(module, algorithm)
            if algorithm and other and algorithm.type == other.type:  # one W4A8 part decides, as it does for experts
                found[module] = min(algorithm, other, key=lambda it: it.a4)
            if (algorithm and algorithm not in NAMES) or (other and other.type) != (algorithm and algorithm.type):
                unsaid.append(tensor.name)
    if unsaid:
        with contextlib.suppress(OSError):
            map_path(output).unlink()  # it is an earlier file's
        text = f"No quantized_layers map is written, since none can give the types of {some(dict.fromkeys(unsaid))}."
        return note("no-map", unsaid[0], text)
    found = _with_experts_together(found)
    quantization = {
        "quant_algo": MIXED,
        "kv_cache_quant_algo": None,
        "quantized_layers": {module: _entry(algorithm) for module, algorithm in found.items() if algorithm},
        "exclude_modules": [module for module, algorithm in found.items() if not algorithm],
    }
    producer = {"name": "hf2gguf", "version": tool_version(), "sha256": digest_of_json(quantization)}
    write_text(map_path(output), json.dumps({"producer": producer, "quantization": quantization}, indent=2) + "\n")
    return None


def _with_experts_together(found: Mapping[str, Precision | None]) -> dict[str, Precision | None]:
    """One entry for all the experts of a layer where they agree, as ModelOpt writes it."""
    parents = {module: match[0] if (match := _EXPERTS.match(module)) else module for module in found}
    under: dict[str, set[Precision | None]] = {}
    for module, algorithm in found.items():
        under.setdefault(parents[module], set()).add(algorithm)
    return {(parents[module] if len(under[parents[module]]) == 1 else module): it for module, it in found.items()}


def _entry(algorithm: Precision) -> dict[str, Any]:
    group = _NVFP4_GROUP if algorithm.type == types.NVFP4 else algorithm.type.block
    return {"quant_algo": NAMES[algorithm]} | ({"group_size": group} if group > 1 else {})
