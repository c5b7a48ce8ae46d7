"""Audio towers that libmtmd would compute differently are refused, and those that it differs on get a warning."""

import json

import pytest

from hf2gguf import Error, convert
from support import projectors

pytestmark = pytest.mark.sweep
CONFIG, PROCESSOR = "config.json", "processor_config.json"


def change(file, key, value):
    content = holder = json.loads(file.read_text())
    *parents, last = key.split(".")
    for parent in parents:
        holder = holder[parent]
    holder[last] = value
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "file", "key", "value", "message"),
    [
        ("qwen2_audio", PROCESSOR, "feature_extractor.hop_length", 200, "hop_length = 200 in place of 160"),
        ("qwen2_audio", CONFIG, "audio_config.activation_function", "relu", "activation_function = relu"),
        ("voxtral", CONFIG, "audio_config", {"hidden_size": 64, "intermediate_size": 256}, "4 frames of 64 in a row"),
        ("granite_speech_plus", CONFIG, "encoder_config.cat_hidden_layers", [0, 2], "the middle layer"),
        ("voxtral_realtime", CONFIG, "audio_config.rope_parameters.rope_theta", 1e4, "rope_theta = 10000"),
        ("vibevoice_asr", CONFIG, "semantic_tokenizer_encoder_config.kernel_size", 5, "differ in kernel_size"),
        ("muse_spark", CONFIG, "vision_config.layer_types", ["full_attention"] * 6, "full attention in other layers"),
        ("nemotron_h_omni", CONFIG, "audio_config.convolution_bias", True, "convolution_bias = True"),
        ("nemo_speechlm", CONFIG, "audio_config.diarization_config.chunk_length", 340, "chunk_length = 340"),
    ],
)
def test_a_setting_that_libmtmd_lacks_is_refused(name, file, key, value, message, tmp_path, out):
    folder = projectors.build(name, tmp_path)
    change(folder / file, key, value)
    with pytest.raises(Error, match=message):
        convert(folder, out, mmproj=True, dry_run=True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("audioflamingo3", "attends to that silence"),
        ("voxtral", "half as many embeddings"),
        ("granite_speech", "LoRA adapter"),
        ("muse_spark", "a side over 24 pixels"),
        ("nemotron_h_omni", "only on square pictures"),
    ],
)
def test_a_difference_from_the_source_is_told(name, words, tmp_path, out):
    report = convert(projectors.build(name, tmp_path), out, mmproj=True, dry_run=True)
    assert words in " ".join(report.warnings)
