"""Muse Glimmer: a tower in which three layers of four attend within windows, a pixel shuffle, and three layers."""

from ..mapping.towers.builder import Projector
from ..mapping.towers.kind import projector
from ..mapping.towers.muse import MuseConfig, add_muse_vision


@projector(MuseConfig, "muse_glimmer")
def _build(model: Projector, config: MuseConfig) -> None:
    add_muse_vision(model, config)
