"""Write a Modelfile. Its syntax has no escapes, and Ollama drops each character in it that is not printable."""

from collections.abc import Sequence

from ..common.errors import Error
from .settings import OllamaSettings


def modelfile_text(
    settings: OllamaSettings, model: str, *, projector: str | None = None, adapters: Sequence[str] = ()
) -> str:
    """Ollama takes a relative path from the Modelfile's folder. Raises `Error` for what a Modelfile cannot say."""
    if len(adapters) > 1:
        raise Error(
            f"Ollama applies only one adapter, and {len(adapters)} were given. Merge the others into the model."
        )
    lines = [f"# {feature}: {_one_line(sentence)}" for feature, sentence in settings.unmatched.items()]
    lines += [f"FROM {_path(path)}" for path in (model, projector) if path]
    lines += [f"ADAPTER {_path(path)}" for path in adapters]
    if settings.parser:
        lines.append(f"PARSER {settings.parser}")
    for name, value in settings.parameters.items():
        lines += [f"PARAMETER {name} {it}" for it in (map(_quoted, value) if isinstance(value, list) else [value])]
    if settings.template:
        if '"""' in settings.template:
            raise Error('A Modelfile cannot hold a template with """ in it. Write those quotes as {{ "\\"\\"\\"" }}.')
        lines.append(f'TEMPLATE """{settings.template}"""')
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return "".join(it if it.isprintable() else " " for it in text)


def _path(path: str) -> str:
    if path.startswith(("~", '"')):  # which would be a home folder, or open a quotation
        path = f"./{path}"
    return path if path.isprintable() and " " not in path else _quoted(path)


def _quoted(text: str) -> str:
    if not text.isprintable():
        raise Error(f"A Modelfile cannot hold {text!r:.200}, which has a character that is not printable. Rename it.")
    return f'"""{text}"""' if '"' in text else f'"{text}"'
