"""Read text and JSON as editors save them, and turn what is wrong with them into our own errors."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ..common import limits
from ..common.errors import Error, raise_all
from .inputs import InputFile


class Document(BaseModel):
    """The part of a file that we read. Other keys are ignored."""

    model_config = ConfigDict(defer_build=True, allow_inf_nan=False, protected_namespaces=())


D = TypeVar("D", bound=BaseModel)


def read_bytes(file: InputFile) -> bytes:
    if file.size > limits.MAX_JSON_BYTES:
        raise Error(f"{file.path} holds {file.size} bytes, over the limit of {limits.MAX_JSON_BYTES}. Check the file.")
    return file.read(0, file.size).tobytes()


def read_text(file: InputFile) -> str:
    """UTF-8, or the UTF-16 that Windows tools write; with no byte-order mark, and with LF line ends."""
    data = read_bytes(file)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Error(f"{file.path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str | bytes, subject: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise Error(f"{subject} nests deeper than the limit of the JSON parser. Download it again.") from None
    except ValueError as error:
        raise Error(f"{subject} is not valid JSON: {error}. Correct it, or download it again.") from error


def read_object(file: InputFile) -> dict[str, Any]:
    content = parse_json(read_text(file), file.path)
    if not isinstance(content, dict):
        raise Error(f"{file.path} does not hold a JSON object. Correct it, or download it again.")
    return content


def validated(model: type[D], content: object, subject: str) -> D:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = []
        for fault in error.errors(include_url=False)[:100]:
            field = ".".join(str(part)[:80] for part in fault["loc"])
            given = "" if isinstance(fault["input"], dict | list) else f" is {fault['input']!r:.80}"
            place = f"{subject}: {field}{given}" if field else subject
            problems.append(f"{place}: {fault['msg'].removeprefix('Value error, ')}. Correct it.")
        raise_all(subject, problems)
        raise
