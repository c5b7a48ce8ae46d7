"""A release's small files, beside the card and the manifest. None needs a GGUF file to be on disk."""

import json
import tempfile
from pathlib import Path

from gguf_tools.common.steps import log_step
from gguf_tools.ollama import OllamaSettings, modelfile_text

from .card import Card


def companions(card: Card) -> dict[str, bytes]:
    """Each by its name: the licences, what Ollama reads, and the plot. Only two need the manifest to have builds."""
    files = card.provenance.licences.contents | {name: text.encode() for name, text in _for_ollama(card).items()}
    return files | ({card.plot_name: _plot(card)} if card.points else {})


def _for_ollama(card: Card) -> dict[str, str]:
    """The Hub serves `template` and `params` with whichever file `ollama run hf.co/...` asks for."""
    about, texts = card.about, {}
    if about.ollama_template:
        texts["template"] = about.ollama_template
    if about.ollama_parameters:
        texts["params"] = json.dumps(about.ollama_parameters, indent=2, ensure_ascii=False) + "\n"
    if paths := [f"./{build.files[0].name}" for build in card.for_ollama]:
        settings = OllamaSettings(
            template=about.ollama_template,
            parameters=about.ollama_parameters or {},
            parser=about.ollama_parser,
            unmatched=about.ollama_unmatched,
        )
        texts[card.modelfile_name] = modelfile_text(settings, paths[0], projector=next(iter(paths[1:]), None))
    return texts


def _plot(card: Card) -> bytes:
    log_step("Drawing %s", card.plot_name)
    from ..verifying.plot import draw  # matplotlib is slow to import

    with tempfile.TemporaryDirectory() as folder:
        draw(card.points, path := Path(folder, card.plot_name))
        return path.read_bytes()
