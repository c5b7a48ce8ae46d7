"""Qwen3-VL, and the later Qwens that have its tower without DeepStack."""

from pydantic import Field

from gguf_tools.storage.documents import Document

from ..mapping.towers.builder import Projector
from ..mapping.towers.kind import projector
from ..mapping.towers.qwen3_vit import DeepStackVit, Qwen3Vit, add_qwen3_vision
from ..mapping.towers.qwen_vit import MergerNames

_MERGER = MergerNames("norm", "linear_fc1", "linear_fc2")


class _Qwen3VL(Document):
    vision_config: DeepStackVit = Field(default_factory=DeepStackVit)


class _Qwen35(Document):
    vision_config: Qwen3Vit = Field(default_factory=Qwen3Vit)


@projector(_Qwen3VL, "qwen3_vl", "qwen3_vl_moe")
def _with_deepstack(model: Projector, config: _Qwen3VL) -> None:
    add_qwen3_vision(model, config.vision_config, _MERGER, config.vision_config.deepstack_visual_indexes)


@projector(_Qwen35, "qwen3_5", "qwen3_5_moe", "qwen4_exp")
def _without_deepstack(model: Projector, config: _Qwen35) -> None:
    add_qwen3_vision(model, config.vision_config, _MERGER)
