"""The sections of the model card. All that they say comes from the manifest."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf_tools.common.sizes import size_text
from gguf_tools.runtimes.backends import READ_IN, by_outcome, fits_of, percent

from . import ollama
from .manifest import EXACT_CHECKS, Build, Fp4, Manifest, Role, Transform
from .markdown import as_name, as_text, code_block, table
from .memory import Overhead
from .runtimes import OLLAMA, SIDE_FLAGS

# In the order of the default card. Each is a method of `Card`, and a template has `{{ name }}` for it.
SECTIONS = (
    "title",
    "source",
    "files",
    "activations",
    "caveats",
    "choosing",
    "side_files",
    "running",
    "prompt_format",
    "runtimes",
    "method",
)
ALWAYS_SHOWN = "caveats"  # also if a template leaves it out
_PURPOSES = {
    "mmproj": "The projector, which the model needs to see or hear",
    "mtp": "The MTP head, which drafts tokens for faster decoding",
    "lora": "A LoRA adapter",
}
_TRANSFORMS: dict[Transform, str] = {
    "hadamard": "**Hadamard rotation**: needs a recent llama.cpp, and does not load in Ollama.",
    "scale": "**Channel scaling**: a LoRA adapter that was made for the source gives wrong results. Fit it to the file "
    "with `lora2gguf --text-model FILE`.",
}
_CORPUS = "hf2gguf's built-in corpus, which is model-written"
_COMMANDS = {
    "chat": ["llama-cli"],
    "completion": ["llama-completion", "-p", "Once upon a time", "-n", "64"],
    "embedding": ["llama-embedding", "-p", "Some text"],
    "ranking": ["llama-server", "--reranking"],
}
_USUAL_GIGABYTES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)


@dataclass(frozen=True)
class Card:
    """With a `repo`, it also shows how to get the files. `memories` are the sizes that some were made to fit."""

    manifest: Manifest
    repo: str | None
    context_length: int
    memories: Sequence[int]
    can_plot: bool

    def fields(self) -> dict[str, Any]:
        """The front matter."""
        manifest, about = self.manifest, self.manifest.about
        fields: dict[str, Any] = {}
        if manifest.source.is_on_hub:
            fields |= {"base_model": manifest.source.name, "base_model_relation": "quantized"}
        fields |= manifest.license
        if about:
            fields |= {"pipeline_tag": about.pipeline_tag, "language": about.languages}
        fields["tags"] = ["gguf", *(["imatrix"] if any(build.calibration for build in manifest.builds) else [])]
        return {key: value for key, value in fields.items() if value}

    def sections(self) -> dict[str, str]:
        """Each section by its name. It ends with an empty line, or is empty."""
        return {name: "".join(f"{part}\n\n" for part in getattr(self, f"_{name}")() if part) for name in SECTIONS}

    @property
    def plot_name(self) -> str:
        """The file of the plot."""
        return f"{self.manifest.name}-divergence.png"

    @cached_property
    def points(self) -> dict[str, tuple[int, float, float]]:
        """What the plot shows; nothing, if there is to be none."""
        points = {
            build.label: (build.size_bytes, build.mean_kld, build.mean_kld_error or 0.0)
            for build in self.manifest.models
            if build.mean_kld is not None
        }
        return points if self.can_plot and len(points) > 1 else {}

    @property
    def modelfile_name(self) -> str:
        """The file of the Modelfile."""
        return f"{self.manifest.name}.Modelfile"

    @cached_property
    def modelfile(self) -> str | None:
        """None, unless Ollama has run a file."""
        if not self._for_ollama or not self.manifest.about:
            return None
        model, *projectors = self._for_ollama
        side_files: dict[Role, str] = {build.role: build.files[0].name for build in projectors}
        return ollama.modelfile(self.manifest.about, model.files[0].name, side_files)

    @cached_property
    def _for_ollama(self) -> list[Build]:
        """A text model that it runs, and any projector."""
        running = [it for it in self.manifest.builds if any(ok and OLLAMA in name for name, ok in it.runtimes.items())]
        models = [build for build in running if build.role == "model"]
        return [self._usual(models), *[build for build in running if build.role == "mmproj"][:1]] if models else []

    def _usual(self, models: Sequence[Build]) -> Build:
        """The file for the examples: the nearest to five bits, of those that load anywhere and no other outdoes."""
        models = [build for build in models if not build.is_rotated] or models
        return min(models, key=lambda it: (bool(self.manifest.better_than(it)), abs(it.bits_per_weight - 5)))

    @cached_property
    def _sides(self) -> list[Build]:
        return [build for build in self.manifest.builds if build.role != "model"]

    def _title(self) -> list[str]:
        return [f"# {as_text(self.manifest.name)} GGUF"]

    def _source(self) -> list[str]:
        source, terms = self.manifest.source, self.manifest.license
        origin = as_text(source.name)
        if source.is_on_hub:
            origin = f"[{origin}](https://huggingface.co/{source.name}/tree/{source.revision})"
        if self.manifest.base:
            origin += f", merged into {as_text(self.manifest.base.name)}"
        licence = terms.get("license_name") or terms.get("license")
        terms_text = (
            f"The source's licence applies: {as_text(licence)}." if licence else "The source states no licence."
        )
        return [f"GGUF files of {origin}. {terms_text}"]

    def _files(self) -> list[str]:
        models = sorted(self.manifest.models, key=lambda build: -build.size_bytes)
        outdone = [(build, better) for build in models if (better := self.manifest.better_than(build))]
        has_divergence = any(build.mean_kld is not None for build in models)
        return [
            "## Files",
            table(("File", "Size", "Bits per weight", "KL divergence", "Same top token"), map(_file_row, models)),
            "The KL divergence is from the source model, and lower is better." if has_divergence else "",
            *(f"`{best.label}` is both smaller and better than `{build.label}`." for build, best in outdone),
            f"![Size against KL divergence]({self.plot_name})" if self.points else "",
        ]

    def _activations(self) -> list[str]:
        files = [(build, build.fp4) for build in self.manifest.models if build.fp4]
        if not files:
            return []
        rows = [(_link(build), percent(fp4.a4_share), *_divergences(build)) for build, fp4 in files]
        return [
            "## FP4 activation precision",
            "On a Blackwell GPU, llama.cpp runs the FP4 weights that the file's tags allow with 4-bit activations "
            "(W4A4), which is faster on prompts and less exact. Other devices use at least 8 bits (W4A8), and so does "
            "that one with `GGML_CUDA_MMQ_PREC=q8`.",
            table(("File", "W4A4 share of the layers' matmul work", "KL divergence as W4A8", "As tagged"), rows),
            *(part for build, fp4 in files for part in (_calibrators(build, fp4), _precisions(fp4))),
        ]

    def _caveats(self) -> list[str]:
        builds = self.manifest.builds

        def items(texts_of: Callable[[Build], Iterable[str]]) -> str:
            texts = dict.fromkeys(text for build in builds for text in texts_of(build))
            groups = {text: [build for build in builds if text in texts_of(build)] for text in texts}
            return "\n".join(f"- {text} (For {_named(group, builds)}.)" for text, group in groups.items())

        differences = items(
            lambda it: [f"**{as_text(name)}**: {as_text(text)}" for name, text in it.differences.items()]
        )
        needs = items(lambda it: [f"{as_text(need).removesuffix('.')}." for need in it.runtime_requirements])
        parts = []
        if differences:
            text = "In llama.cpp the files do not behave as the source in these ways, which the publisher has accepted:"
            parts += ["## Differences from the source", text, differences]
        if transformed := items(lambda it: [_TRANSFORMS[step] for step in it.transforms]):
            parts += ["## Transformed files", "These were transformed so that they quantize better:", transformed]
        if needs:
            text = "These files need a recent llama.cpp. An older one may refuse them, or compute something else:"
            parts += ["## Which llama.cpp is needed", text, needs]
        return parts

    def _choosing(self) -> list[str]:
        if not (about := self.manifest.about):
            return []
        overhead = Overhead(about.cache_bytes_per_token, about.working_bytes, about.context_length)
        projector = next((build.size_bytes for build in self._sides if build.role == "mmproj"), 0)
        beside, tokens = overhead.at(self.context_length) + projector, min(self.context_length, about.context_length)
        is_measured = all(build.mean_kld is not None for build in self.manifest.models)
        others = ["In Ollama or an older llama.cpp"] if any(it.is_rotated for it in self.manifest.models) else []
        rows: dict[tuple[str, ...], tuple[str, ...]] = {}
        for memory in sorted({*self.memories, *(size * 10**9 for size in _USUAL_GIGABYTES)}):
            if fitting := [build for build in self.manifest.models if build.size_bytes + beside <= memory]:
                fitting.sort(key=lambda it: (it.mean_kld or 0) if is_measured else -it.size_bytes)
                best, unrotated = fitting[0], next((_link(it) for it in fitting if not it.is_rotated), "none")
                cells = (_link(best), size_text(best.size_bytes + beside), *[unrotated] * len(others))
                rows.setdefault(cells, (_round_size(memory), *cells))
        return [
            "## Which file to choose",
            table(("From this much memory", "Take", "It needs about", *others), rows.values()),
            f"That is an estimate for a context of {tokens:,} tokens{', with the projector' if projector else ''}. "
            f"The cache takes {size_text(1024 * about.cache_bytes_per_token)} for each 1,024 tokens.",
        ]

    def _side_files(self) -> list[str]:
        def row(build: Build) -> tuple[str, ...]:
            purpose = _PURPOSES[build.role]
            if build.role == "lora":
                purpose += f", from {as_text(self.manifest.adapters[build.type.split(':')[1]].name)}"
            return _link(build), size_text(build.size_bytes), purpose, _distance(build)

        headings = ("File", "Size", "What it is", "Distance from the source")
        return ["## Side files", table(headings, map(row, self._sides))] if self._sides else []

    def _running(self) -> list[str]:
        model = self._usual(self.manifest.models)
        program, *flags = _COMMANDS[self.manifest.about.use if self.manifest.about else "chat"]
        first_of_each = {build.type.rpartition(":")[0]: build for build in reversed(self._sides)}
        sides = list(reversed(first_of_each.values()))
        local = ["-m", model.files[0].name]
        lines = [*self._download([model, *sides]), [program, *local, *flags]]
        for side in sides:
            command = [program, *local, *flags] if side.role == "lora" else ["llama-cli", *local]
            lines.append([*command, *SIDE_FLAGS[side.role], side.files[0].name])
        parts = ["## Run it", "With llama.cpp:", code_block(map(shlex.join, lines), "sh")]
        if self.repo:
            straight = shlex.join([program, "-hf", f"{self.repo}:{model.label}", *flags])
            parts += ["Or straight from the Hub:", code_block([straight], "sh")]
        return parts + self._with_ollama()

    def _with_ollama(self) -> list[str]:
        if not self.modelfile or not self.manifest.about:
            return []
        name = self.manifest.name.lower()
        text = ["Some text"] if self.manifest.about.use == "embedding" else []
        lines = [
            *self._download(self._for_ollama, self.modelfile_name),
            ["ollama", "create", name, "-f", self.modelfile_name],
            ["ollama", "run", name, *text],
        ]
        other = "file without Hadamard rotation" if any(it.is_rotated for it in self.manifest.models) else "file"
        return [
            f"With Ollama. For another {other}, change the Modelfile's first line.",
            code_block(map(shlex.join, lines), "sh"),
        ]

    def _download(self, builds: Sequence[Build], *others: str) -> list[list[str]]:
        names = [file.name for build in builds for file in build.files]
        return [["hf", "download", self.repo, *names, *others, "--local-dir", "."]] if self.repo else []

    def _prompt_format(self) -> list[str]:
        example = self.manifest.about and self.manifest.about.prompt_format
        note = "The files carry the chat template, so a runtime makes this prompt by itself."
        return ["## Prompt format", note, code_block([example], "text")] if example else []

    def _runtimes(self) -> list[str]:
        builds = self.manifest.builds
        names = list(dict.fromkeys(name for build in builds for name in build.runtimes))
        cells = {True: "yes", False: "**no**", None: "not tried"}
        rows = [(f"`{it.files[0].name}`", *(cells[it.runtimes.get(name)] for name in names)) for it in builds]
        return [
            "## Where it runs",
            table(("File", *map(as_text, names)), rows) if names else "The files were not tried in any runtime.",
            "Only llama-cpp-python's results were compared with the source's. In another runtime, yes means that the "
            "file loads and gives output."
            if names
            else "",
            *_backends(builds),
        ]

    def _method(self) -> list[str]:
        manifest = self.manifest
        commands = [it.command for it in (manifest.matrix, *manifest.builds) if it and it.command]
        return [
            "## How the files were made",
            *_calibration(manifest),
            *_verification(manifest.builds),
            f"These commands of hf2gguf {as_text(manifest.tool_version)} reproduce them. `manifest.json` has the "
            "digest of each file, and of the inputs. Calibrated bytes also depend on the device.",
            code_block(commands, "sh"),
        ]


def _round_size(size: int) -> str:
    return size_text(size).replace(".0 ", " ")


def _link(build: Build) -> str:
    name = build.files[0].name
    return f"[{name}]({name})" + (f" ({len(build.files)} parts)" if len(build.files) > 1 else "")


def _file_row(build: Build) -> tuple[str, ...]:
    if build.mean_kld is None:
        divergence, agreement = _distance(build), "not measured"
    else:
        divergence, agreement = f"{build.mean_kld:.2g}", f"{build.top1_agreement:.1%}"
    return _link(build), size_text(build.size_bytes), f"{build.bits_per_weight:.2f}", divergence, agreement


def _distance(build: Build) -> str:
    if build.embedding_error is not None:
        return f"relative error {build.embedding_error:.2g}"
    return "not measured" if build.mean_kld is None else f"KL divergence {build.mean_kld:.2g}"


def _divergences(build: Build) -> tuple[str, str]:
    if build.mean_kld is None:
        return "not measured", "not simulated"
    how = "simulated, without the error of some weights" if build.is_partly_simulated else "simulated"
    tagged = "not simulated" if build.tagged_kld is None else f"{build.tagged_kld:.2g} ({how})"
    return f"{build.mean_kld:.2g}", tagged if build.has_w4a4 else "the same"


def _calibrators(build: Build, fp4: Fp4) -> str:
    """Who made a file's FP4 weights, and on what."""
    producer, sentences = as_text(fp4.producer) if fp4.producer else None, []
    if fp4.kept:
        whose = f"{producer}, which its config names" if producer else "a producer that it does not name"
        sentences.append(f"{fp4.kept} FP4 weights are the source's own, so any calibration of them is by {whose}.")
    elif producer:
        sentences.append(f"The source was already quantized with {producer}, which its config names.")
    if fp4.encoded:
        how = "with an importance matrix" if build.calibration else "and nobody calibrated them"
        how = f"and calibrated them on {_text_named(fp4.text)}" if fp4.text else how
        sentences.append(f"hf2gguf encoded {fp4.encoded} FP4 weights, {how}.")
    return f"`{build.files[0].name}`: {' '.join(sentences)}"


def _precisions(fp4: Fp4) -> str:
    """Roles with the same layers share a row."""
    if not fp4.w4a4:
        return "None of them is W4A4."
    rows: dict[tuple[str, ...], list[str]] = {}
    for role in sorted({*fp4.w4a4, *fp4.w4a8}):
        cells = tuple(as_text(layers.get(role, "none")) or "yes" for layers in (fp4.w4a4, fp4.w4a8))
        rows.setdefault(cells, []).append(as_name(role))
    headings = ("FP4 weights", "W4A4 in layers", "W4A8 in layers")
    return table(headings, [(", ".join(roles), *cells) for cells, roles in rows.items()])


def _backends(builds: Sequence[Build]) -> list[str]:
    """Files that fare alike share a row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for build in builds:
        if fits := fits_of(build.matmuls):
            lacking = [fit for fit in fits if fit.cpu_types or fit.fatal_types]
            whole = ", ".join(fit.name for fit in fits if fit not in lacking)
            others = "; ".join(f"{', '.join(names)}: {it}" for it, names in by_outcome(lacking).items())
            rows.setdefault((whole or "none", others or "none"), []).append(f"`{build.files[0].name}`")
    if not rows:
        return []
    return [
        "A back end leaves the types that it lacks to the CPU, which is slower. The shares are of the matmul work for "
        f"a generated token. This was read in the source of llama.cpp {READ_IN.name}, and not run. An older device "
        "may take fewer types.",
        table(("File", "All matmuls run on", "Other back ends"), [(", ".join(it), *row) for row, it in rows.items()]),
    ]


def _text_named(name: str) -> str:
    return {"self": "text that the model generated", "builtin": _CORPUS}.get(name) or as_text(name)


def _named(group: Sequence[Build], among: Sequence[Build]) -> str:
    if group == among:
        return "all files"
    if group == [build for build in among if build.role == "model"]:
        return "all files of the text model"
    return ", ".join(f"`{build.files[0].name}`" for build in group)


def _calibration(manifest: Manifest) -> list[str]:
    texts = {
        "error feedback": "Calibrated with GPTQ: {}.",
        "importance matrix": "Quantized with an importance matrix: {}.",
    }
    groups = {text: [it for it in manifest.builds if it.calibration == how] for how, text in texts.items()}
    parts = [text.format(_named(group, manifest.builds)) for text, group in groups.items() if group]
    if on_corpus := [build for build in manifest.builds if build.uses_corpus]:
        parts.append(f"Some or all of the calibration text is {_CORPUS}: {_named(on_corpus, manifest.builds)}.")
    if matrix := manifest.matrix:
        name, text = matrix.file.name, _text_named(matrix.text)
        parts.append(f"The importance matrix is [{name}]({name}), from {matrix.tokens:,} tokens of {text}.")
    keeps_fp4 = any(build.fp4 and build.fp4.kept for build in manifest.builds)
    return parts or ["hf2gguf calibrated no file." if keeps_fp4 else "No file was calibrated."]


def _verification(builds: list[Build]) -> list[str]:
    """A paragraph for the files that had all of gguf-verify, only its exact checks, and none of it."""
    full = [build for build in builds if "gguf-verify" in build.checks]
    exact = [build for build in builds if EXACT_CHECKS in build.checks]
    given = next((build.verify_text for build in full if build.verify_text), None)
    sample = as_text(given.rpartition(" sha256:")[0]) if given else "a short mixed text"
    run = [build for build in full if build.role != "mtp"]
    groups = [
        (
            "Verified",
            "the keys, tensors and tokenizer were compared with the source's, and so was the output in llama.cpp, on "
            f"{sample}.",
            run,
        ),
        (
            "Exact checks only",
            "the keys, tensors and tokenizer were compared with the source's, and nothing was run in llama.cpp.",
            [build for build in builds if build in (*full, *exact) and build not in run],
        ),
        (
            "Not verified",
            "the structure was checked, and nothing was compared with the source.",
            [build for build in builds if build not in (*full, *exact)],
        ),
    ]
    parts = [f"{level}, for {_named(group, builds)}: {text}" for level, text, group in groups if group]
    declared = {name for build in builds for name in build.differences}  # those have a section of their own
    if changed := dict.fromkeys(as_text(name) for build in builds for name in build.accepted if name not in declared):
        parts.append(f"Changed on purpose, and so not held to the source: {', '.join(changed)}.")
    return parts
