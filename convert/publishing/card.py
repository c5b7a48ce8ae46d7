"""The model card."""

import re

import yaml

from gguf_tools.common.sizes import size_text

from .manifest import Manifest


def as_text(text: str) -> str:
    """Spell Markdown's and HTML's marks as character references, so that text from a source cannot act as markup."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$:@{}]", lambda mark: f"&#{ord(mark[0])};", " ".join(text.split()))


def model_card(manifest: Manifest, repo: str | None) -> str:
    source, first = manifest.source, manifest.builds[0]
    front = {"base_model": source.name, "base_model_relation": "quantized"} if source.is_on_hub else {}
    link = f"[{as_text(source.name)}](https://huggingface.co/{source.name}/tree/{source.revision})"
    merged = f", merged into {as_text(manifest.base.name)}" if manifest.base else ""
    licence = manifest.license.get("license_name") or manifest.license.get("license")
    needs = dict.fromkeys(
        f"- {it.label}: {as_text(need)}" for it in manifest.builds for need in it.runtime_requirements
    )
    rows = [
        f"| [{it.files[0].name}]({it.files[0].name}){f' ({len(it.files)} parts)' if len(it.files) > 1 else ''} "
        f"| {size_text(sum(file.size_bytes for file in it.files))} | {it.bits_per_weight:.2f} "
        + (
            "| not measured | not measured |"
            if it.mean_kld is None
            else f"| {it.mean_kld:.2g} | {it.top1_agreement:.1%} |"
        )
        for it in manifest.builds
    ]
    commands = [f"llama-cli -hf {repo}:{first.label}", f"ollama run hf.co/{repo}:{first.label}"] if repo else []
    paragraphs = [
        f"---\n{yaml.safe_dump(front | manifest.license | {'tags': ['gguf']}, sort_keys=False)}---",
        f"# {as_text(manifest.name)} GGUF",
        f"GGUF files of {link if source.is_on_hub else as_text(source.name)}{merged}. "
        + (f"The source's licence applies: {as_text(licence)}." if licence else "The source states no licence."),
        "\n".join(
            ["| File | Size | Bits per weight | KL divergence | Same top token |", "|---|---|---|---|---|", *rows]
        ),
        "Divergence is from the source model, measured in llama.cpp on a short mixed text; lower is better. "
        "`manifest.json` has the source revision, the options and each file's SHA-256.",
        "## Runtime",
        "\n".join(["These files need a recent llama.cpp:", "", *needs])
        if needs
        else "Any llama.cpp that has this architecture.",
        "## Run it",
        "\n".join(["```sh", *commands, f"llama-cli -m {first.files[0].name}", "```"]),
    ]
    return "\n\n".join(paragraphs) + "\n"
