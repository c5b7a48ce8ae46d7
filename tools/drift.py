"""List what a llama.cpp source has and we lack. Usage: python tools/drift.py DIR

Exits with 0 if left_out.toml has a reason for all of it, with 1 if not, and with 2 if DIR cannot be understood.

The types that each back end multiplies are read from its `supports_op`, without the conditions on shapes and devices.
Architectures, projector types, tensor types and tokenizers are held against our records and codecs. A key or a tensor
counts as ours if our source spells its name. So this does not notice an architecture that begins to read a key or a
tensor which another one already has. Nor does it read libmtmd's tensors, whose names both sides put together in parts.
"""

import argparse
import ast
import re
import sys
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path
from typing import NamedTuple

import gguf

from gguf_tools.codecs import encodable
from gguf_tools.codecs.coding import can_decode
from gguf_tools.container.types import BY_NAME
from gguf_tools.runtimes.architectures import architecture_named
from gguf_tools.runtimes.backends import BACKENDS, WEIGHT_TYPES
from gguf_tools.runtimes.pre_tokenizers import NOT_BYTE_LEVEL, TOKENIZERS, runtime_names
from gguf_tools.runtimes.projectors import RECORDS

LEFT_OUT = Path(__file__).with_name("left_out.toml")
_CONVERT, _GGUF_TOOLS = (Path(__file__).resolve().parents[1] / folder for folder in ("convert", "gguf_tools"))
_ARCH, _MODEL, _VOCAB = "src/llama-arch.cpp", "src/llama-model.cpp", "src/llama-vocab.cpp"
_GGML, _MTMD = "ggml/include/ggml.h", "tools/mtmd/mtmd-impl.h"
_NAME_EVERYTHING = ("llama-arch.cpp", "llama-model-saver.cpp")  # so a name in these is no sign of its use
# What our source leaves to the builders: an architecture's name, a tower's, or a layer's number.
_PREFIX = re.compile(r"^(%s|clip\.(%s|vision|audio)|((enc|dec)\.)?blk\.%d)\.")
_OF_LEFT_OUT_ARCHITECTURES = "Only architectures that are left out read them"


class _TypeList(NamedTuple):
    """A passage of a back end that names types."""

    file: str  # under ggml/src
    marks: tuple[str, ...]  # it begins after the last of these, each of which follows the one before
    end: str = "case GGML_OP_"
    entry: str = r"case GGML_TYPE_(\w+):"
    refuses: bool = False


_DENSE, _EXPERTS, _COMPARED = (
    "case GGML_OP_MUL_MAT:",
    "case GGML_OP_MUL_MAT_ID:",
    r"(?:src\[0\]->|src0_)type == GGML_TYPE_(\w+)",
)
_CUDA = _TypeList("ggml-cuda/ggml-cuda.cu", ("bool ggml_backend_cuda_device_supports_op(", _EXPERTS))
_SYCL = ("bool do_ggml_backend_sycl_device_supports_op(", _EXPERTS)
_HEXAGON = _TypeList("ggml-hexagon/htp-kparams.cpp", ("bool htp_matmul_check_types(", "switch"), "default:")


def _for_each_op(file: str, function: str, entry: str = _CUDA.entry) -> tuple[_TypeList, ...]:
    return tuple(_TypeList(file, (f"bool {function}(", op), entry=entry) for op in (_DENSE, _EXPERTS))


# For dense weights, and then for experts if that is another passage.
_TYPE_LISTS = {
    **dict.fromkeys(("CUDA", "HIP", "MUSA"), (_CUDA,)),
    "Metal": (
        _TypeList(
            "ggml-metal/ggml-metal-device.m", ("bool ggml_metal_supports_mul_mat_op(",), "return", _COMPARED, True
        ),
    ),
    "Vulkan": (_TypeList("ggml-vulkan/ggml-vulkan.cpp", ("bool ggml_backend_vk_device_supports_op(", _EXPERTS)),),
    "SYCL": (_TypeList("ggml-sycl/ggml-sycl.cpp", _SYCL, entry=_COMPARED, refuses=True),),
    "OpenCL": _for_each_op("ggml-opencl/ggml-opencl.cpp", "ggml_opencl_supports_op", _COMPARED),
    "WebGPU": _for_each_op("ggml-webgpu/ggml-webgpu.cpp", "ggml_backend_webgpu_device_supports_op"),
    "Hexagon": (_HEXAGON._replace(marks=(*_HEXAGON.marks, "switch")), _HEXAGON),
    "OpenVINO": (_TypeList("ggml-openvino/ggml-openvino.cpp", ("supported_types{",), "}", r"GGML_TYPE_(\w+)"),),
    "CANN": _for_each_op("ggml-cann/ggml-cann.cpp", "ggml_backend_cann_supports_op"),
}
# SYCL takes every type that it does not refuse, so it may take one that it has no kernel for.
_KERNELS = {"SYCL": _TypeList("ggml-sycl/convert.cpp", ("ggml_get_dequant_sycl(",), "default:")}


class NotUnderstood(Exception):
    """The folder is no llama.cpp source, or is laid out in a way that this does not know."""


class Gap(NamedTuple):
    """One thing that we lack."""

    kind: str  # a table of left_out.toml
    name: str
    detail: str = ""
    reason: str = ""  # why we leave it out, if we do so on purpose


class LlamaCppSource:
    """The names in a llama.cpp source. Each method raises `NotUnderstood` before it would give too few."""

    def __init__(self, root: Path) -> None:
        if not (root / "include/llama.h").is_file():
            raise NotUnderstood(f"{root} is no llama.cpp source: it has no include/llama.h. Give a checkout's root.")
        self.root = root

    def text(self, file: str | Path) -> str:
        """A C++ file without its comments."""
        if not (self.root / file).is_file():
            raise self._changed(file, "the file is missing")
        text = (self.root / file).read_text(encoding="utf-8", errors="replace")
        return re.sub(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", r"\1", text, flags=re.S)

    def matches(self, file: str, pattern: str, expected: str) -> dict[str, str]:
        """The pattern's first group by its last, in the whole file. The name `expected` must be among them."""
        found = {match[match.re.groups]: match[1] for match in re.finditer(pattern, self.text(file))}
        if expected not in found:
            raise self._changed(file, f"{expected} is not among the {len(found)} matches of {pattern}")
        return found

    def table(self, file: str, heading: str, entry: str) -> list[tuple[str, str]]:
        """The two groups of each entry between the braces that follow `heading`, which may hold nothing else."""
        body = re.search(rf"\b{heading}\s*=?\s*\{{(.*?)\}}\s*;", self.text(file), re.S)
        if not body or not (entries := re.findall(entry, body[1])):
            raise self._changed(file, f"{heading} is missing or empty")
        if rest := re.sub(entry, "", body[1]).replace(",", " ").split():
            raise self._changed(file, f"{heading} has an entry of an unknown form: {' '.join(rest):.80}")
        return entries

    def names(self, file: str, table: str) -> list[tuple[str, str]]:
        """Each constant of a `std::map`, with its name in a GGUF file."""
        return self.table(file, table, r'\{\s*(\w+)\s*,\s*"([^"]*)"\s*\}')

    def readers(self) -> dict[str, list[str]]:
        """The files of libllama that use each constant for a key or a tensor, without their suffix."""
        if not (models := sorted(self.root.glob("src/models/*.cpp"))):
            raise self._changed("src/models", "it holds no .cpp file")
        found = defaultdict(list)
        for path in sorted(self.root.glob("src/*.cpp")) + models:
            if path.name not in _NAME_EVERYTHING:
                for constant in set(re.findall(r"LLM_(?:KV|TENSOR)_\w+", self.text(path.relative_to(self.root)))):
                    found[constant].append(path.stem)
        return found

    def model_classes(self) -> dict[str, str]:
        """The class of each architecture's constant, without `llama_model_`. Its file has that name, with - for _."""
        return self.matches(
            _MODEL, r"(?=case \w+:(?:\s*case \w+:)*\s*return new llama_model_(\w+))case (\w+)", "LLM_ARCH_LLAMA"
        )

    def types_taken(self, passage: _TypeList) -> frozenset[str]:
        """The types of weights that it lets pass. All take F32 and F16, and name them for activations too."""
        file = f"ggml/src/{passage.file}"
        text = self.text(file)
        for mark in passage.marks:
            text = text.partition(mark)[2]
        text, end, _ = text.partition(passage.end)
        if not end or not (named := frozenset(re.findall(passage.entry, text))):
            raise self._changed(file, f"no type is named after {' and '.join(passage.marks)}")
        return (WEIGHT_TYPES - named if passage.refuses else WEIGHT_TYPES & named) | {"F32", "F16"}

    def _changed(self, file: str | Path, fault: str) -> NotUnderstood:
        return NotUnderstood(f"{self.root / file} is not laid out as expected: {fault}. Adapt tools/drift.py to it.")


class _Spellings(NamedTuple):
    """The strings of one of our modules."""

    plain: set[str]
    composed: re.Pattern[str]  # its f-strings, and the prefixes that it joins to its own strings

    def spells(self, name: str) -> bool:
        return any(it in self.plain or self.composed.fullmatch(it) for it in (name, f"{name}.weight", f"{name}.bias"))


def _spellings(path: Path) -> _Spellings:
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    plain = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"Keys(\.\w+){2}", dotted := ast.unparse(node)):
            plain.add(str(reduce(getattr, dotted.split("."), gguf)).removeprefix("{arch}."))
    # A hole takes only a word of the same module, or a letter or digit: `attn_{part}` is not every new `attn_` tensor.
    words = [re.escape(word) for word in plain if re.fullmatch(r"[\w.]+", word)]
    hole = f"(?:{'|'.join([*words, '[a-z0-9]'])})"
    patterns = [re.escape(prefix) + hole for prefix in plain if re.fullmatch(r"(\w+\.){2,}", prefix)]
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            parts = [str(part.value) if isinstance(part, ast.Constant) else None for part in node.values]
            if re.fullmatch(r"[\w.]+", "".join(filter(None, parts))):
                patterns.append("".join(hole if part is None else re.escape(part) for part in parts))
    return _Spellings(plain, re.compile("|".join(patterns)))


@cache
def _modules(folder: Path) -> list[_Spellings]:
    return [_spellings(path) for path in folder.rglob("*.py")]


def _is_spelled(name: str) -> bool:
    return any(module.spells(_PREFIX.sub("", name)) for module in _modules(_CONVERT) + _modules(_GGUF_TOOLS))


def _is_written(name: str, *folders: str) -> bool:
    return any(name in module.plain for folder in folders for module in _modules(_CONVERT / folder))


def _architectures(source: LlamaCppSource) -> Iterator[Gap]:
    for _, name in source.names(_ARCH, "LLM_ARCH_NAMES"):
        if not architecture_named(name).is_recorded:
            yield Gap("architectures", name)
        elif not _is_written(name, "architectures", "mapping"):
            yield Gap("architectures", name, "it has a record, but no family")


def _keys_and_tensors(source: LlamaCppSource, left_out: set[str]) -> Iterator[Gap]:
    """Those that only the architectures in `left_out` read need no reason of their own."""
    names, classes, readers = dict(source.names(_ARCH, "LLM_ARCH_NAMES")), source.model_classes(), source.readers()
    wanted = {it for constant, it in classes.items() if names.get(constant) not in left_out}
    unwanted = set(classes.values()) - wanted
    for kind, table in (("keys", "LLM_KV_NAMES"), ("tensors", "LLM_TENSOR_NAMES")):
        files_by_name: dict[str, list[str]] = defaultdict(list)  # several constants may have one name
        for constant, name in source.names(_ARCH, table):
            files_by_name[name] += readers[constant]
        for name, files in files_by_name.items():
            if not _is_spelled(name):
                is_unwanted = files and unwanted.issuperset(file.replace("-", "_") for file in files)
                detail = f"read in {', '.join(dict.fromkeys(files))}" if files else ""
                yield Gap(kind, name, detail, _OF_LEFT_OUT_ARCHITECTURES if is_unwanted else "")


def _types(source: LlamaCppSource) -> Iterator[Gap]:
    for spelling, number in source.table(_GGML, "enum ggml_type", r"GGML_TYPE_(\w+)\s*=\s*(\d+)"):
        kind = BY_NAME.get(spelling)
        if kind is None or kind.id != int(number):
            if spelling != "COUNT":
                yield Gap("types", spelling, f"number {number}")
            continue
        if not can_decode(kind):
            yield Gap("decoders", spelling)
        if kind not in encodable():
            yield Gap("encoders", spelling)


def _tokenizers(source: LlamaCppSource) -> Iterator[Gap]:
    for name in source.matches(_VOCAB, r'tokenizer_pre\s*==\s*"([^"]+)"', "qwen2"):
        if name not in (*runtime_names(), *NOT_BYTE_LEVEL):
            yield Gap("pre-tokenizers", name)
    for name in source.matches(_VOCAB, r'tokenizer_model\s*==\s*"([^"]+)"', "gpt2"):
        if name not in TOKENIZERS:
            yield Gap("tokenizers", name)


def _projectors(source: LlamaCppSource) -> Iterator[Gap]:
    for _, name in source.names(_MTMD, "PROJECTOR_TYPE_NAMES"):
        if not any(name in towers for towers in RECORDS.values()):
            yield Gap("projector-types", name)
        elif not _is_written(name, "projectors", "mapping/towers"):
            yield Gap("projector-types", name, "it has a record, but no projector")
    for name in source.matches(_MTMD, r'#define\s+KEY_\w+\s+"([^"]+)"', "clip.projector_type"):
        if not _is_spelled(name):
            yield Gap("projector-keys", name)


def _backends(source: LlamaCppSource) -> Iterator[Gap]:
    taken, recorded = cache(source.types_taken), {f"ggml-{backend.name.lower()}" for backend in BACKENDS}
    for backend in BACKENDS:
        dense, experts = taken(_TYPE_LISTS[backend.name][0]), taken(_TYPE_LISTS[backend.name][-1])
        fatal = dense - taken(_KERNELS[backend.name]) if backend.name in _KERNELS else frozenset()
        for field, found in (("dense", dense), ("experts", experts), ("fatal", fatal)):
            if changed := found ^ getattr(backend, field):
                yield Gap("back-ends", backend.name, f"its record's `{field}` is wrong on {' '.join(sorted(changed))}")
    for folder in sorted(source.root.glob("ggml/src/ggml-*/")):
        if folder.name not in recorded:
            yield Gap("back-ends", folder.name)


def reasons() -> dict[tuple[str, str], str]:
    """Why we leave each thing out, by its kind and name."""
    tables = tomllib.loads(LEFT_OUT.read_text(encoding="utf-8"))
    return {(kind, name): why for kind, table in tables.items() for why, names in table.items() for name in names}


def gaps(root: Path) -> list[Gap]:
    """All that we lack of the source at `root`. Raises `NotUnderstood`."""
    source, why = LlamaCppSource(root), reasons()
    architectures = list(_architectures(source))
    left_out = {gap.name for gap in architectures if (gap.kind, gap.name) in why}
    found = [*architectures, *_types(source), *_tokenizers(source), *_projectors(source)]
    found += [*_keys_and_tensors(source, left_out), *_backends(source)]
    return [gap._replace(reason=why.get((gap.kind, gap.name), gap.reason)) for gap in found]


def main(arguments: list[str] | None = None) -> int:
    """Print what has a reason, and then the drift. Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="DIR", help="the root of a llama.cpp source")
    root = parser.parse_args(arguments).source
    try:
        found = gaps(root)
    except NotUnderstood as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    explained = defaultdict(list)
    for gap in found:
        if gap.reason:
            explained[f"{gap.kind}: {gap.reason}"].append(gap.name)
    print("Known, with a reason")
    for heading, names in sorted(explained.items()):
        listing = textwrap.wrap(" ".join(names), 116, break_on_hyphens=False)
        print(f"  {heading}", *listing, sep="\n    ")
    drift = [f"  {it.kind}: {it.name}" + (it.detail and f" ({it.detail})") for it in found if not it.reason]
    if not drift:
        print(f"\nNo drift: {root} has nothing else that we lack.")
        return 0
    print(f"\nDrift: {root} has these, and we lack them", *drift, sep="\n")
    print(f"Add each, or give it a reason in tools/{LEFT_OUT.name}.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
