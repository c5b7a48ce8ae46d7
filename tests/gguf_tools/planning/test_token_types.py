"""`--token-type`, judged by what b9222's llama-cli prints and how llama.cpp tokenizes."""

from pathlib import Path

import pytest

from gguf_tools import Error, edit, requantize
from hf2gguf import convert, verify
from tests.support import ggufs, libllama, releases, tiny, tokenizers
from tests.support.commands import invoke, tool

TYPES, THINK = "tokenizer.ggml.token_type", 383
PROMPT = "So<think>be it"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model to which <think> was added as trainers add it, and its file."""
    folder = tiny.build(tmp_path_factory.mktemp("thinker") / "tiny", bos_token_id=380, eos_token_id=382)
    tokenizer = tokenizers.byte_level(size=380)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>"]})
    tokenizer.save_pretrained(folder)
    assert tokenizer.convert_tokens_to_ids("<think>") == THINK
    return folder, convert(folder, folder.with_name("hidden.gguf")), tokenizer(PROMPT).input_ids


def codes(report):
    return [each.code for each in report.diagnostics]


def reply(path):
    """Of a model that is made to say <think> three times."""
    settings = ("-st", "-p", "Hi", "-n", 3, "-t", 1, "--temp", 0, "--simple-io", "--no-warmup", "-c", 256)
    return tool("llama-cli", "-m", path, "--logit-bias", f"{THINK}+1000", *settings)


def test_think_vanishes_until_it_is_user_defined_and_stays_one_token(thinker, out):
    folder, hidden, tokens = thinker
    assert "<think>" not in reply(hidden.output)
    assert codes(hidden) == ["hidden-thinking"] and "--token-type '<think>' user-defined" in hidden.warnings[0]
    assert invoke("hf2gguf", folder, out, "--token-type", "<think>", "user-defined").stderr.count("warning") == 0
    assert "<think>" * 3 in reply(out)
    assert THINK in tokens and libllama.tokenize(out, [PROMPT]) == [tokens]
    assert verify(folder, out, exact_only=True).passed


def test_each_command_changes_that_type_and_nothing_else(thinker, tmp_path):
    source = thinker[1].output
    expected = ggufs.keys(Path(source))
    expected[TYPES][THINK] = 4
    edit(source, tmp_path / "a.gguf", token_types={"<think>": "USER_DEFINED"})
    requantize(source, tmp_path / "b.gguf", token_types_by_id={THINK: "user-defined"})
    invoke("gguf-edit", source, tmp_path / "c.gguf", "--token-type-by-id", THINK, "user-defined")
    assert [ggufs.keys(tmp_path / f"{name}.gguf") for name in "abc"] == [expected] * 3


def test_a_normal_token_is_cut_up_which_verify_accepts_only_by_name(thinker, out):
    folder, hidden, tokens = thinker
    report = edit(hidden.output, out, token_types={"<|begin|>": "normal", "<|stop|>": "normal", "<think>": "normal"})
    assert set(codes(report)) == {"tokenization-changed"} and libllama.tokenize(out, [PROMPT]) != [tokens]
    assert TYPES in str(verify(folder, out, exact_only=True).files[0].problems)
    assert verify(folder, out, exact_only=True, accept=TYPES).passed


def test_a_type_that_llama_cpp_overrules_gets_a_warning(thinker, out):
    assert codes(edit(thinker[1].output, out, token_types={"<|start|>": "control"})) == ["no-effect"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_types": {"<thnik>": "control"}}, "no token '<thnik>'.*--token-type-by-id"),
        ({"token_types": {"<think>": "shown"}}, "Choose from normal, control, user-defined, unused"),
        ({"token_types_by_id": {384: "control"}}, "from 0 to 383"),
        ({"token_types_by_id": {-1: "control"}}, "token_types_by_id takes"),
    ],
)
def test_a_wrong_token_or_type_is_refused(options, message, thinker, out):
    with pytest.raises(Error, match=message):
        edit(thinker[1].output, out, **options)
    assert not out.exists()


def test_a_recipes_own_change_is_accepted_and_its_card_reproduces_it(thinker, tmp_path, monkeypatch):
    (tmp_path / "tiny").symlink_to(thinker[0])
    keys = 'types = ["f16"]\nverify = "exact"\ntoken_types = {"<think>" = "user-defined"}\n'
    recipe = releases.recipe_in(tmp_path, keys + 'token_types_by_id = {380 = "normal", 382 = "normal"}', version=3)
    invoke("gguf-publish", recipe, "--out", tmp_path / "out", "--no-upload")
    (file,) = (tmp_path / "out/T-GGUF").glob("*.gguf")
    assert ggufs.keys(file)[TYPES][380:] == [1, 3, 1, 4]
    releases.assert_commands_reproduce(file.parent, tmp_path, monkeypatch)
