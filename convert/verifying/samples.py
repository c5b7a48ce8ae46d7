"""The image and the audio clip that gguf-verify gives a projector. Both are computed, so that any size can be had."""

from dataclasses import replace

import numpy as np

from gguf_tools.common.arrays import Bytes, Floats
from gguf_tools.runtimes.projectors import StoredTower

from ..mapping.towers.probes import ImageProbe, Probe

# A 3:2 photograph, of 640 x 427 pixels for patches of 14. It is in patches, to cost all towers about the same.
_ORDINARY_PATCHES = (45.7, 30.5)
_ORDINARY_SECONDS = 3.3037  # much less than a chunk, and no whole number of frames


def image(width: int, height: int) -> Bytes:
    """Height x width x 3 bytes of waves, different in each colour, and with no symmetry.

    Thin dark lines cross them, as in print, so that two ways of resampling give other pixels.
    """
    rows, columns = np.mgrid[:height, :width]
    y, x = rows / max(width, height), columns / max(width, height)
    red = np.sin(17 * x * (1 + y) + 5 * y)
    green = np.sin(23 * np.hypot(x - 0.3, y - 0.2))
    blue = np.cos(19 * y * (1.5 - x) - 7 * x * x)
    waves = 127.5 + 120 * np.stack([red, green, blue], axis=-1)
    waves[((columns + rows // 3) % 11 < 2) | (rows % 13 < 2)] *= 0.3
    return np.asarray(np.round(waves), np.uint8)


def audio(samples: int, sampling_rate: int) -> Floats:
    """A gliding tone with overtones that swells and fades as syllables do, over a little noise."""
    seconds = np.arange(samples) / sampling_rate
    pitch = 180 + 70 * np.sin(2.3 * seconds) + 30 * np.sin(9.1 * seconds)
    phase = 2 * np.pi * np.cumsum(pitch) / sampling_rate
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 20))
    loudness = 0.55 + 0.45 * np.sin(19 * seconds)
    noise = np.random.default_rng(0).standard_normal(samples)
    return np.asarray(0.2 * loudness * voice + 0.01 * noise, np.float32)


def ordinary(probe: Probe, patch_size: int) -> Probe:
    """The probe for an input as users have them: an image that is not square and must be resized, or a short clip."""
    if isinstance(probe, ImageProbe):
        width, height = (round(patches * patch_size) for patches in _ORDINARY_PATCHES)
        return replace(probe, width=width, height=height)
    return replace(probe, samples=round(_ORDINARY_SECONDS * probe.sampling_rate))


def patch_size_of(tower: StoredTower) -> int:
    """In pixels; a usual one if the file states none that makes sense."""
    patch = tower.get("patch_size")
    return patch if type(patch) is int and 0 < patch <= 64 else 16


def medium_for(probe: Probe) -> Bytes | Floats:
    """The image or the audio clip, in the size that a tower asks for."""
    if isinstance(probe, ImageProbe):
        return image(probe.width, probe.height)
    return audio(probe.samples, probe.sampling_rate)
