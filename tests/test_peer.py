"""Our files beside those of llama.cpp's converter. docs/models.md gives the reason for each difference."""

import math
import re
import subprocess
import sys

import gguf
import pytest

from gguf_tools import check
from gguf_tools.container.parts import read_model
from hf2gguf import convert
from hf2gguf.drafts.mapped import open_model
from hf2gguf.verifying.reference import original_of
from hf2gguf.verifying.structure import compare_structure
from support import families, ggufs, judge, tiny
from support.commands import PEER, ROOT

# The peer takes a dense Nemotron-H that transformers saved for a MoE, and its file does not load.
NAMES = [name for name in families.FAMILIES if name != "nemotron_h"]
WITH_MTP = ("glm4_moe", "nemotron_h moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_MERGED = r"attn_(qkv|gate)|ssm_(alpha|beta)"
DELIBERATE = {
    "mistral": "context_length",
    "ministral3": "yarn_log_multiplier",
    "smollm3": "rope_pattern",
    "llama4_text": "rope_pattern",
    "qwen2_moe": r"^output\.",
    "olmo2": r"^output\.",
    "olmo3": "yarn_attn_factor|freq_base_swa",
    "qwen3_5_text": _MERGED,
    "qwen3_5_moe_text": _MERGED,
    "nemotron_h moe": r"\.rope\.|attn_[qk]\.",
    "gemma2": r"attn_q\.",
    "gemma3_text": "attn_q_norm",
    "gemma4_text": "head_count_kv",
    "gemma4_text moe": "feed_forward_length",
    "gpt2": "feed_forward_length",
    "phi3": "sliding_window",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    built = {name: families.build(name, tmp_path_factory.mktemp("peer")) for name in NAMES}
    for name in WITH_MTP:
        families.add_mtp(name, built[name])
        tiny.edit_json(built[name] / "config.json", num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    subprocess.run([sys.executable, ROOT / "tests/support/peer.py", PEER, *built.values()], check=True)
    return built


def keys_to_expect(name, peers, ours):
    """The peer's keys. Where it labels the size otherwise, our label must be the count of our file's weights.

    With no size in the model's name, the peer labels a MoE as experts x size, and we give the total. OLMo's total has
    the tied head that we write again.
    """
    keys = ggufs.keys(peers)
    if "x" in keys["general.size_label"] or name == "olmo2":
        total = sum(math.prod(shape) for shape in ggufs.shapes(ours).values())
        keys["general.size_label"] = gguf.size_label(total, total, 0, 0)
    return keys


def test_metadata_and_tensors_agree(folders, out):
    differences = {}
    for name, folder in folders.items():
        convert(folder, out, outtype="f32")
        assert check(folder / "peer.gguf").problems == []
        ours, theirs = ggufs.keys(out), keys_to_expect(name, folder / "peer.gguf", out)
        names = [key for key in theirs if ours.get(key) != theirs[key]]
        names += [key for key in ours if key.startswith("general.") and key not in theirs]
        tensors = check(out, diff=folder / "peer.gguf").diff.tensors
        names += [tensor.name for tensor in tensors if tensor.note or tensor.relative_error > 1e-6]
        differences[name] = [each for each in names if not re.search(DELIBERATE.get(name, "^$"), each)]
    assert {name: names for name, names in differences.items() if names} == {}


@pytest.mark.parametrize("name", NAMES)
def test_gguf_verify_passes_the_peers_file_if_and_only_if_it_is_right(name, folders):
    """The peer ignores a few of the tiny models' unusual settings, and then llama.cpp's logits show it."""
    folder, file = folders[name], folders[name] / "peer.gguf"
    differences = compare_structure(read_model(file), original_of(open_model(folder, None, None)), 1).differences
    faults = [difference.text for difference in differences if difference.is_fault]
    try:
        error = judge.distance(families.found(name, file), families.expected(name, folder))
    except ValueError:  # the file does not load, which gguf-verify finds by running it
        error = None
    assert error is None or (error < 3e-3) == (not faults), faults
    assert not [it.text for it in differences if "no such key" in it.text]
