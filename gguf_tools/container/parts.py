"""A model in one GGUF file or split over several."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..common.errors import Error, some
from .header import TensorInfo
from .reader import GgufFile, read_gguf
from .values import Metadata

NUMBER_KEY, COUNT_KEY, TENSORS_KEY = SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def part_path(whole: Path, index: int, count: int) -> Path:
    return whole.with_name(f"{whole.name.removesuffix('.gguf')}-{index + 1:05}-of-{count:05}.gguf")


def whole_path(part: Path) -> Path:
    match = PART_NAME.fullmatch(part.name)
    return part.with_name(f"{match[1]}.gguf") if match else part


@dataclass(frozen=True)
class GgufModel:
    parts: list[GgufFile]

    @property
    def paths(self) -> list[Path]:
        return [part.file.path for part in self.parts]

    @cached_property
    def metadata(self) -> Metadata:
        return {key: value for key, value in self.parts[0].header.metadata.items() if key not in SPLIT_KEYS}

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {tensor.name: tensor for part in self.parts for tensor in part.header.tensors}


def read_model(path: Path) -> GgufModel:
    """`path` may be any one of the parts."""
    given = read_gguf(path)
    count = _number(given, COUNT_KEY) or 0
    if count <= 1:
        return GgufModel([given])
    if count > 0xFFFF or not PART_NAME.fullmatch(path.name):
        raise Error(f"{path} is one of {count} parts, but is not named like NAME-00001-of-{count:05}.gguf. Rename it.")
    paths = [part_path(whole_path(path), index, count) for index in range(count)]
    if missing := [each.name for each in paths if not each.exists()]:
        raise Error(f"{path} is split in {count} parts, with {some(missing, 20)} missing. Download or copy them all.")
    model = GgufModel([given if each == path else read_gguf(each) for each in paths])
    total = sum(len(part.header.tensors) for part in model.parts)
    for index, part in enumerate(model.parts):
        if [_number(part, key) for key in SPLIT_KEYS] != [index, count, total] or total != len(model.tensors):
            raise Error(
                f"{part.file.path} does not fit the other parts: its split.* keys should say part {index} of {count}, "
                f"with {total} distinct tensors in all. Download or copy all the parts again."
            )
    return model


def _number(part: GgufFile, key: str) -> int | None:
    value = part.header.metadata[key].decode() if key in part.header.metadata else None
    if value is not None and type(value) is not int:
        raise Error(f"{part.file.path} is damaged: {key} is not an integer. Download or convert it again.")
    return value
