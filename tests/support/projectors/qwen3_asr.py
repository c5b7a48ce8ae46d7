from ._qwen import QWEN3_AUDIO, SOUNDS
from ._row import Row
from ._sound import whisper_features

_FEATURES = whisper_features(80)["feature_extractor"] | {"feature_extractor_type": "Qwen3ASRFeatureExtractor"}

ROWS = {
    "qwen3_asr": Row(
        {"audio_config": QWEN3_AUDIO},
        {"feature_extractor": _FEATURES},
        more_sizes=SOUNDS,
        unlike_peer="the peer converts only the original layout, inside a thinker",
    )
}
