"""The names that the user docs of the last release show are still there."""

import inspect
import json
from importlib.metadata import distribution
from pkgutil import resolve_name

import pytest

import gguf_tools
import hf2gguf
from hf2gguf import plugin
from tests.support.commands import ROOT

RELEASED = json.loads((ROOT / "tests/data/release-14ffffa/names.json").read_text())
# They are flags alone now, or gone. CHANGELOG.md has the upgrade step.
REMOVED_KEYWORDS = {
    *("no_lazy", "use_temp_file", "bigendian", "dspark", "trust_remote_code", "base_model_id", "max_buffer_size"),
    *("allow_requantize", "force", "sentence_transformers_dense_modules", "effort"),
}
REMOVED_FLAGS = {"--effort"}
PLUGIN_MEMBERS = {
    plugin.Decoder: "kv_heads head_size q_size kv_size harmless_keys assumed_values in_transformers",
    plugin.Model: "set require layers",
    plugin.Scope: "linear norm at has",
}


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags(name):
    command = distribution("hf2gguf").entry_points[name].load()
    flags = {flag for it in command.params for flag in it.opts + it.secondary_opts}
    assert set(RELEASED["flags"][name]) - REMOVED_FLAGS <= flags


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_arguments_and_keywords(name):
    parameters, arguments = inspect.signature(resolve_name(name)).parameters, RELEASED["arguments"][name]
    assert [it.name for it in parameters.values() if it.kind is it.POSITIONAL_OR_KEYWORD][: len(arguments)] == arguments
    assert set(RELEASED["keywords"][name]) - REMOVED_KEYWORDS <= parameters.keys()


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_public_names(name):
    module = resolve_name(name)
    assert set(RELEASED["attributes"][name]) <= {*module.__all__, "__version__"}
    assert all(getattr(module, each) for each in RELEASED["attributes"][name])


def test_the_packages_share_their_error_and_report():
    assert hf2gguf.Error is gguf_tools.Error and hf2gguf.Report is gguf_tools.Report


def test_the_members_of_the_plugin_classes():
    for kind, members in PLUGIN_MEMBERS.items():
        assert set(members.split()) <= set(dir(kind))
    inspect.signature(plugin.InTransformers).bind(exists=False, model_type="llama")
    inspect.signature(plugin.Architecture).bind(own_keys=(), applies_scales=True, ignores_scales_of=())


@pytest.mark.parametrize("name", RELEASED["fields"])
def test_json_fields(name):
    schema = json.loads((ROOT / "schemas" / f"{name}.json").read_text())
    fields = {field for it in (schema, *schema.get("$defs", {}).values()) for field in it.get("properties", ())}
    assert set(RELEASED["fields"][name]) - REMOVED_KEYWORDS <= fields


def test_models():
    assert set(RELEASED["models"]["hf2gguf"]) <= set(hf2gguf.supported_models())
