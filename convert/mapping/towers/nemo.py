"""NeMo's log-mel features, for which libmtmd reads the filters and the window from the file."""

from typing import Literal

import gguf
import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.storage.documents import Document
from gguf_tools.tensors.sources import constant

from ...checkpoint.fields import Size
from .builder import Projector
from .settings import require_settings

SAMPLING_RATE = 16000
_N_FFT, _WINDOW, _HOP, _PREEMPHASIS = 512, 400, 160, 0.97
_MAX_MEL_BINS = 256
# Slaney's mel scale is linear up to 1000 Hz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class NemoFeatures(Document):
    """A feature extractor's config. libmtmd has transformers' defaults built in, so these need not be stated."""

    feature_size: Size | None = None
    sampling_rate: Size = SAMPLING_RATE
    hop_length: Size = _HOP
    n_fft: Size = _N_FFT
    win_length: Size = _WINDOW
    preemphasis: float | None = _PREEMPHASIS
    mel_filters_dtype: Literal["float32", "float16", "bfloat16"] = "float32"  # what training rounded them to


def add_spectrogram(projector: Projector, features: NemoFeatures, mel_bins: int) -> None:
    """Check the feature extractor, and write its mel filters and its window."""
    require_settings(projector, features, sampling_rate=SAMPLING_RATE, preemphasis=_PREEMPHASIS)
    require_settings(projector, features, hop_length=_HOP, n_fft=_N_FFT, win_length=_WINDOW)
    projector.require(features.feature_size in (None, mel_bins), "other mel bins than its feature extractor gives")
    projector.require(mel_bins <= _MAX_MEL_BINS, f"{mel_bins} mel bins")
    kind = gguf.GGMLQuantizationType[_TYPES[features.mel_filters_dtype]]
    for name, values in (("mel_filters", _mel_filters(mel_bins)), ("window", np.hanning(_WINDOW).astype(np.float32))):
        rounded = gguf.dequantize(gguf.quantize(values, kind), kind)
        projector.root.put(f"a.{name}", constant(f"the spectrogram's {name}", rounded))


def _mel_filters(count: int) -> Floats:
    """Triangles of equal area over the FFT's bins, evenly spaced on Slaney's scale, as librosa makes them."""
    highest = SAMPLING_RATE / 2
    mels = np.linspace(0, _KNEE_MELS + np.log(highest / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    hertz = np.linspace(0, highest, _N_FFT // 2 + 1)
    triangles = [corners[index : index + 3] for index in range(count)]
    return np.array([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles], np.float32)
