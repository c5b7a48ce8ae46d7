"""The model card."""

import re

import yaml

from gguf_tools.common.sizes import size_text

from .manifest import EXACT_CHECKS, Build, Manifest

_PURPOSES = {
    "mmproj": "The projector, which the model needs to see or hear",
    "mtp": "The MTP head, which drafts tokens for faster decoding",
    "lora": "A LoRA adapter",
}
_FLAGS = {"mmproj": "--mmproj", "mtp": "--spec-type draft-mtp --model-draft", "lora": "--lora"}


def as_text(text: str) -> str:
    """Spell Markdown's and HTML's marks as character references, so that text from a source cannot act as markup."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$:@{}]", lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def model_card(manifest: Manifest, repo: str | None) -> str:
    """The README.md of a release. With a `repo`, it also shows how to run the model straight from the Hub."""
    models = [build for build in manifest.builds if build.role == "model"]
    side_files = [build for build in manifest.builds if build.role != "model"]
    paragraphs = [
        _front_matter(manifest),
        f"# {as_text(manifest.name)} GGUF",
        f"{_origin_sentence(manifest)} {_licence_sentence(manifest)}",
        _table(models),
        "Divergence is from the source model, measured in llama.cpp on a short mixed text; lower is better. "
        "`manifest.json` has the source revision, the options and each file's SHA-256.",
        *_verification(manifest.builds),
        *(["## Side files", _side_table(side_files, manifest)] if side_files else []),
        "## Runtime",
        _requirements(manifest.builds),
        "## Run it",
        _commands(models[0], side_files, repo),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _front_matter(manifest: Manifest) -> str:
    fields: dict[str, object] = {}
    if manifest.source.is_on_hub:
        fields |= {"base_model": manifest.source.name, "base_model_relation": "quantized"}
    fields |= manifest.license
    fields["tags"] = ["gguf"]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _origin_sentence(manifest: Manifest) -> str:
    source = manifest.source
    origin = as_text(source.name)
    if source.is_on_hub:
        origin = f"[{origin}](https://huggingface.co/{source.name}/tree/{source.revision})"
    if manifest.base:
        origin += f", merged into {as_text(manifest.base.name)}"
    return f"GGUF files of {origin}."


def _licence_sentence(manifest: Manifest) -> str:
    licence = manifest.license.get("license_name") or manifest.license.get("license")
    if not licence:
        return "The source states no licence."
    return f"The source's licence applies: {as_text(licence)}."


def _verification(builds: list[Build]) -> list[str]:
    """A paragraph for the files that had only the exact checks, and one for those that had none."""
    lesser = [build for build in builds if "gguf-verify" not in build.checks]
    groups = {
        "Exact checks only, for {}: the keys, tensors and tokenizer were compared with the source's, and nothing was "
        "run in llama.cpp.": [build for build in lesser if EXACT_CHECKS in build.checks],
        "Not verified, for {}: the structure was checked, and nothing was compared with the source or run in "
        "llama.cpp.": [build for build in lesser if EXACT_CHECKS not in build.checks],
    }
    return [
        text.format("all files" if group == builds else ", ".join(f"`{build.files[0].name}`" for build in group))
        for text, group in groups.items()
        if group
    ]


def _table(builds: list[Build]) -> str:
    heading = ["| File | Size | Bits per weight | KL divergence | Same top token |", "|---|---|---|---|---|"]
    return "\n".join([*heading, *map(_table_row, builds)])


def _table_row(build: Build) -> str:
    name = build.files[0].name
    link = f"[{name}]({name})"
    if len(build.files) > 1:
        link += f" ({len(build.files)} parts)"
    if build.mean_kld is None:
        divergence = agreement = "not measured"
    else:
        divergence = f"{build.mean_kld:.2g}"
        agreement = f"{build.top1_agreement:.1%}"
    return f"| {link} | {size_text(build.size_bytes)} | {build.bits_per_weight:.2f} | {divergence} | {agreement} |"


def _side_table(builds: list[Build], manifest: Manifest) -> str:
    lines = ["| File | Size | What it is | Distance from the source |", "|---|---|---|---|"]
    for build in builds:
        name, purpose = build.files[0].name, _PURPOSES[build.role]
        if build.role == "lora":
            purpose += f", from {as_text(manifest.adapters[build.type.split(':')[1]].name)}"
        lines.append(f"| [{name}]({name}) | {size_text(build.size_bytes)} | {purpose} | {_distance(build)} |")
    return "\n".join(lines)


def _distance(build: Build) -> str:
    if build.embedding_error is not None:
        return f"relative error {build.embedding_error:.2g}"
    return "not measured" if build.mean_kld is None else f"KL divergence {build.mean_kld:.2g}"


def _requirements(builds: list[Build]) -> str:
    items = [f"- {build.label}: {as_text(need)}" for build in builds for need in build.runtime_requirements]
    if not items:
        return "Any llama.cpp that has this architecture."
    return "\n".join(["These files need a recent llama.cpp:", "", *dict.fromkeys(items)])


def _commands(build: Build, side_files: list[Build], repo: str | None) -> str:
    commands = []
    if repo:
        commands += [f"llama-cli -hf {repo}:{build.label}", f"ollama run hf.co/{repo}:{build.label}"]
    local = f"llama-cli -m {build.files[0].name}"
    commands.append(local)
    first_of_each = {each.type.rpartition(":")[0]: each for each in reversed(side_files)}
    commands += [f"{local} {_FLAGS[each.role]} {each.files[0].name}" for each in reversed(first_of_each.values())]
    return "\n".join(["```sh", *commands, "```"])
