"""What is derived from a file's metadata, with no Ollama, torch or transformers."""

import pytest

from gguf_tools.common.errors import Error
from gguf_tools.ollama import OllamaSettings, modelfile_text, ollama_settings
from tests.support.ollama import BOS, EOS, metadata_with

pytestmark = pytest.mark.quick

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"


def settings_of(template, **keys):
    return ollama_settings(metadata_with(template, **keys))


def without_a_template(**keys):
    metadata = metadata_with("", **keys)
    del metadata["tokenizer.chat_template"]
    return ollama_settings(metadata)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"temp": 0.6, "top_k": 20, "top_p": 0.95}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
        ({"top_k": 64}, {"temperature": 1.0, "top_k": 64, "top_p": 1.0}),  # the rest as in transformers
        ({"penalty_repeat": 1.05, "penalty_last_n": -1}, {"repeat_penalty": 1.05, "repeat_last_n": 512}),
        ({"temp": "hot", "top_p": float("nan")}, {}),
    ],
)
def test_sampling_is_the_sources_and_not_ollamas(stated, expected):
    keys = {f"general.sampling.{key}": value for key, value in stated.items()} | {"llama.context_length": 512}
    assert without_a_template(**keys) == OllamaSettings(parameters={"stop": [EOS], "repeat_penalty": 1.0} | expected)


def test_a_sampler_that_ollama_lacks_is_named():
    assert "mirostat" in without_a_template(**{"general.sampling.mirostat": 2}).unmatched["sampling"]
    penalty = {"general.sampling.penalty_repeat": 1.05, "general.architecture": "qwen3"}
    assert "ignores repeat_penalty" in without_a_template(**penalty).unmatched["sampling"]


def test_an_embedding_model_gets_no_settings():
    assert settings_of(TURNS, **{"llama.pooling_type": 3}) == OllamaSettings()


def test_the_bos_comes_once():
    adds, adds_none = ({"tokenizer.ggml.add_bos_token": it} for it in (True, False))
    assert BOS not in settings_of("{{ bos_token }}" + TURNS, **adds).template
    assert BOS in settings_of("{{ bos_token }}" + TURNS, **adds_none).template
    assert list(settings_of(TURNS, **adds).unmatched) == ["bos"]


@pytest.mark.parametrize(
    "template",
    ["{% if", "{{ raise_exception('no') }}", "Hello", "{{ messages[0].content | upper }}", "{{ 'x' * 10**10 }}"],
)
def test_a_template_that_cannot_be_followed_gives_none_and_says_so(template):
    settings = settings_of(template)
    assert settings.template is None and "no template" in settings.unmatched["chat"]


@pytest.mark.parametrize(
    "words", ["Round {{ loop.index }}", "{% if loop.index > 7 %}!{% endif %}", "{{ m.content | length }}"]
)
def test_a_plain_chat_that_differs_is_named(words):
    assert "a plain chat" in settings_of(TURNS.replace("<end>", f" {words}<end>")).unmatched["chat"]


def test_a_template_may_take_only_parts():
    settings = settings_of(TURNS.replace("m.content", "m.content[0].text"))
    assert settings == settings_of(TURNS)


def test_the_template_for_tools_is_used_with_tools():
    calls = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}<end>"
    with_tools = "<tools>{{ tools | tojson }}" + TURNS.replace("<end>", calls)
    settings = settings_of(TURNS, **{"tokenizer.chat_template.tool_use": with_tools})
    assert "{{- if .ToolCalls }}<call>" in settings.template and "<tools>" in settings.template


def test_an_architecture_whose_template_ollama_ignores_is_named():
    assert list(settings_of(TURNS, **{"general.architecture": "gemma4"}).unmatched) == ["renderer"]


def test_a_modelfile_names_the_side_files():
    text = modelfile_text(OllamaSettings(), "./m.gguf", projector="./mm proj.gguf", adapters=["../a.gguf"])
    assert text == 'FROM ./m.gguf\nFROM "./mm proj.gguf"\nADAPTER ../a.gguf\n'


@pytest.mark.parametrize(
    ("settings", "path", "adapters", "cause"),
    [
        (OllamaSettings(), "a\nSYSTEM b", [], "not printable"),
        (OllamaSettings(), "m.gguf", ["a", "b"], "only one adapter"),
        (OllamaSettings('"""\nSYSTEM b'), "m.gguf", [], "cannot hold a template"),
    ],
)
def test_what_a_modelfile_cannot_say_is_refused(settings, path, adapters, cause):
    with pytest.raises(Error, match=cause):
        modelfile_text(settings, path, adapters=adapters)
