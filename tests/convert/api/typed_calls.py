"""What a type checker makes of our functions. `make lint` checks this file, and fails on a needless `type: ignore`."""

from pathlib import Path
from typing import assert_type

import torch

import hf2gguf
from gguf_tools import Report, edit, requantize


def reports(flag: bool, either: str | list[str]) -> None:
    assert_type(hf2gguf.convert(Path("in"), "out", outtype="q8_0", vocab_only=flag), Report)
    assert_type(hf2gguf.convert("in", outtype=("f16", "q8_0"), with_mmproj=flag), list[Report])
    assert_type(hf2gguf.convert("in", with_mmproj=True), list[Report])
    assert_type(hf2gguf.convert("in", with_mmproj=flag), Report | list[Report])
    assert_type(hf2gguf.convert_adapter("in", base=Path("base")), Report)
    assert_type(hf2gguf.convert_adapter("in", outtype=["f16"]), list[Report])
    assert_type(requantize("in", tensor_types={"attn_v": "q8_0"}), Report)
    assert_type(requantize("in", type=["q8_0"]), list[Report])
    assert_type(requantize("in", type=either), Report | list[Report])


def from_memory(model: torch.nn.Module) -> None:
    assert_type(hf2gguf.convert(model, "out", tokenizer=None), Report)
    assert_type(hf2gguf.convert_adapter(model, "out"), Report)


def mistakes() -> None:
    hf2gguf.convert("in", vocab_only="no")  # type: ignore[call-overload]
    hf2gguf.convert("in", no_lazy=True)  # type: ignore[call-overload]
    requantize("in", type={"q8_0"})  # type: ignore[call-overload]
    edit("in", threads="2")  # type: ignore[arg-type]
    hf2gguf.calibrate("in", dry_run=True)  # type: ignore[call-arg]
    hf2gguf.publish("in", upload="no")  # type: ignore[arg-type]
