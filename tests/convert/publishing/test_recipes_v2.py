"""Recipes of version 2: mixes, keys for one type, one calibration, memory budgets, and edits in place of builds."""

import re
import shlex
import shutil

import pytest

from gguf_tools import Error
from gguf_tools.container.parts import read_model
from gguf_tools.options import RequantOptions
from gguf_tools.options.declaration import declarations
from hf2gguf import convert, publish
from hf2gguf.measuring import prepared
from hf2gguf.options import ConvertOptions
from hf2gguf.pipeline import writing
from hf2gguf.publishing.memory import memory_beside_the_weights
from hf2gguf.publishing.recipe import Entry
from hf2gguf.quantizing import calibrated
from hf2gguf.reports import FileVerdict
from hf2gguf.text.chunks import BUILT_IN_TEXT
from tests.support import adapters, families, ggufs, tiny
from tests.support.commands import run, run_json, tool
from tests.support.hub import TOKEN
from tests.support.releases import assert_commands_reproduce, manifest_in, recipe_in

TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
BRIEFLY = 'calibrate = "text.txt"\nchunks = 2\ncontext = 32\n'


@pytest.fixture
def release(folder, tmp_path):
    shutil.copy(BUILT_IN_TEXT, tmp_path / "text.txt")

    def go(keys, outcome="done", verify="none", out="dist", **recipe):
        (model,) = publish(
            recipe_in(tmp_path, f'verify = "{verify}"\n{keys}', **recipe), tmp_path / out, upload=False
        ).models
        assert model.outcome == outcome, (model.error, model.builds)
        return model

    return go


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist/T-GGUF"


def test_a_name_means_the_mix_and_version_1_warns_that_it_does_not(release, dist, clean_gguf, tmp_path):
    assert not release('types = ["q2_k", "Q4_K", "nvfp4"]').warnings
    for name in ("Q2_K", "Q4_K_M"):
        tool("llama-quantize", clean_gguf, tmp_path / "theirs.gguf", name)
        assert ggufs.types(dist / f"T-{name}.gguf") == ggufs.types(tmp_path / "theirs.gguf")
    (warning,) = release('types = ["q2_k", "q8_0", "q5_k_m"]', version=1).warnings
    assert warning.startswith("Q2_K is the plain type") and set(ggufs.types(dist / "T-Q2_K.gguf").values()) == {
        "Q2_K",
        "F32",
    }


def test_every_option_that_shapes_a_file_is_a_key():
    about_the_run = "dry_run resume overwrite threads scheduler device"
    other_files = "vocab_only ple_only with_mmproj mmproj_type modelfile modelfile_adapter modelfile_projector"
    flags = {it.name for options in (ConvertOptions, RequantOptions) for it in declarations(options) if it.help}
    assert flags - set(Entry.model_fields) == {*about_the_run.split(), *other_files.split()}


def test_a_type_has_keys_of_its_own_and_the_cards_commands_reproduce_it(release, dist, tmp_path, monkeypatch):
    (tmp_path / "my template.jinja").write_text(TEMPLATE)
    convert(tmp_path / "tiny", other := tmp_path / "other.gguf", outtype="q3_k_l")
    release("""
        override_kv = { general.author = "It's $me", "general.note" = true }
        tensor_types = { attn = "q5_0" }
        special_tokens = { eot = "<|start|>" }
        types = [
            "q4_k_m",
            { type = "q4_k_m", label = "Q4_K_L", token_embedding_type = "q8_0", tensor_types = { attn_v = "q8_0" } },
            { type = "nvfp4", prec_a4 = { ffn_up = true }, chat_template_file = "my template.jinja" },
            { types_from = "other.gguf", tensor_types = { attn = "q3_k" }, split_max_tensors = 12 },
        ]
    """)
    usual, large = ggufs.types(dist / "T-Q4_K_M.gguf"), ggufs.types(dist / "T-Q4_K_L.gguf")
    assert {name for name in usual if usual[name] != large[name]} == {
        "token_embd.weight",
        "blk.0.attn_v.weight",
        "blk.1.attn_v.weight",
    }
    assert large["blk.0.attn_q.weight"] == "Q5_0"
    keys = ggufs.keys(dist / "T-NVFP4.gguf")
    assert (keys["general.author"], keys["tokenizer.chat_template"]) == ("It's $me", TEMPLATE)
    assert "blk.0.ffn_up.weight" not in ggufs.w4a8(dist / "T-NVFP4.gguf")
    copied = read_model(dist / "T-copied-00001-of-00002.gguf").tensors
    assert all(copied[name].type.name == kind for name, kind in ggufs.types(other).items() if "attn" not in name)
    assert_commands_reproduce(dist, tmp_path, monkeypatch)


@pytest.mark.parametrize("source", ["tiny", "tiny.gguf"])
def test_one_calibration_serves_all_and_its_matrix_is_published(
    source, release, dist, clean_gguf, tmp_path, monkeypatch
):
    shutil.copy(clean_gguf, tmp_path)
    passes, one_pass = [], calibrated.encode_calibrated
    monkeypatch.setattr(calibrated, "encode_calibrated", lambda *a: passes.append(len(a[0])) or one_pass(*a))
    types = '"f16", "q4_k_m", { type = "q4_0", tensor_types = { attn = "q8_0" } }, { target_size = "1.2MB" }'
    release(f'{BRIEFLY}types = [{types}, {{ type = "q5_0", error_feedback = false }}]', source=source)
    manifest = manifest_in(dist)
    assert passes == [3] and manifest["matrix"]["tokens"] == 64 and (dist / "T-1.2MB.gguf").stat().st_size <= 1.2e6
    assert [build["calibration"] for build in manifest["builds"]] == [
        None,
        *["error feedback"] * 3,
        "importance matrix",
    ]
    assert "loaded 14 importance" in tool(
        "llama-quantize", "--imatrix", dist / "T-imatrix.gguf", "--dry-run", clean_gguf, "Q4_0"
    )
    assert_commands_reproduce(dist, tmp_path, monkeypatch)


def test_text_is_generated_once(release, monkeypatch):
    calls = []
    monkeypatch.setattr(prepared, "generate_chunks", lambda *_: calls.append(1) or [tiny.TOKENS])
    release('calibrate = "self"\nchunks = 2\ncontext = 32\ntypes = ["q4_0", { type = "q5_0", fuse_qkv = true }]')
    assert calls == [1]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "granitemoehybrid", "lfm2"])
def test_the_cache_is_the_size_that_llama_cpp_gives_it(family, tmp_path, out):
    convert(families.build(family, tmp_path), out)
    printed = tool("llama-completion", "-m", out, "-c", 8192, "-n", 1, "-p", "a", "-no-cnv", "--no-warmup", "-v")
    (mebibytes,) = set(re.findall(r"llama_kv_cache: size = +([\d.]+) MiB \( *8192 cells", printed))
    model = read_model(out)
    ours = memory_beside_the_weights(model.metadata, model.tensors).cache_bytes_per_token * 8192 / 2**20
    assert ours == pytest.approx(float(mebibytes), abs=0.01)


def test_a_ladder_of_memory_budgets_leaves_room_for_the_cache(release, dist):
    release('memory = ["502MB", "502.3MB"]\ncontext_length = 200\nchunks = 1\ncontext = 32')
    about, sizes = manifest_in(dist)["about"], [(dist / f"T-for_{it}MB.gguf").stat().st_size for it in (502, 502.3)]
    beside = about["working_bytes"] + 200 * about["cache_bytes_per_token"]
    assert 501.9e6 < sizes[0] + beside <= 502e6 < sizes[1] + beside <= 502.3e6
    assert "| 502 MB | [T-for_502MB.gguf]" in (dist / "README.md").read_text()
    (warning,) = release('memory = ["8GB", "16GB"]\nchunks = 1\ncontext = 32').warnings
    assert warning.startswith("T-for_16GB.gguf is the same file as T-for_8GB.gguf")
    assert "shorter context_length" in release('memory = "400MB"', "failed").error


def test_a_change_of_metadata_edits_the_files_to_what_a_new_build_gives(release, dist, folder, tmp_path, monkeypatch):
    keys = f'{BRIEFLY}types = ["q4_k_m", {{ type = "nvfp4", error_feedback = false }}, {{ target_bpw = 6 }}]\n'
    (tmp_path / "about.json").write_text('{"general.author": "Someone"}')
    fixes = f'chat_template = "{TEMPLATE}"\nmetadata = "about.json"\nremove_metadata = ["general.size_label"]'
    release(keys + fixes, out="fresh")
    release(keys)
    original = {path.name: path.read_bytes() for path in dist.glob("*.gguf")}
    monkeypatch.setattr(writing, "write_plans", None)  # nothing can be encoded from here on

    assert all(build.edited for build in release(keys + fixes).builds)
    assert all(
        path.read_bytes() == (tmp_path / "fresh/T-GGUF" / path.name).read_bytes() for path in dist.glob("*.gguf")
    )
    assert "cannot parse" in release(keys + 'chat_template = "{% if %}"', "failed").error
    release(keys)
    assert {path.name: path.read_bytes() for path in dist.glob("*.gguf")} == original
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.undo()  # the corpus has chats, so GPTQ reads the source's template
    assert [build.edited for build in release(keys).builds] == [False, True, False]
    assert ggufs.keys(dist / "T-NVFP4.gguf")["tokenizer.chat_template"] == TEMPLATE
    tiny.edit_json(folder / "config.json", rms_norm_eps=1e-3)
    assert not any(
        it.edited for it in publish(tmp_path / "recipe.toml", dist.parent, upload=False, dry_run=True).models[0].builds
    )


def test_verdicts_outlast_a_new_description_and_a_larger_worse_file_is_flagged(release, dist):
    keys = 'types = ["q5_0", { type = "q8_0", label = "Odd", tensor_types = { ffn_down = "q2_k" } }]\n'
    model = release(keys, verify="full")
    assert [build.outdone_by for build in model.builds] == [None, "T-Q5_0.gguf"] and "both larger" in model.warnings[-1]
    assert "`Q5_0` is both smaller and better than `Odd`" in (dist / "README.md").read_text()
    before = manifest_in(dist)["builds"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf2gguf.publishing.checks.verify_group", None)
        release(f'{keys}general_description = "Better"', verify="full")
    assert [(it["mean_kld"], it["checks"]) for it in manifest_in(dist)["builds"]] == [
        (it["mean_kld"], it["checks"]) for it in before
    ]
    # This key changes what llama.cpp computes, so the file is run again. That it differs is no fault by itself.
    wrong = f'types = ["q5_0"]\nchat_template = "{TEMPLATE}"\noverride_kv = {{ "llama.rope.freq_base" = 2.0 }}'
    (problem,) = release(wrong, "check failed", verify="full").builds[0].problems
    assert "KL divergence" in problem


@pytest.fixture
def verified(monkeypatch):
    """The names of the files that gguf-verify is asked about. It passes them."""
    names = []

    def verify_group(_like, paths, *_, **_options):
        names.extend(path.name for path in paths)
        return [FileVerdict(file="", passed=True, problems=[], suspects=[], warnings=[], size_bytes=0)] * len(paths)

    monkeypatch.setattr("hf2gguf.publishing.checks.verify_group", verify_group)
    return names


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", f'chat_template = "{TEMPLATE}"'),
        ("", 'general_name = "Other"'),
        ("", "prec_a4 = { ffn_up = true }"),
        ("", 'special_tokens = { eot = "<|start|>" }'),
        ('accept = ["output.weight"]', ""),
    ],
)
def test_a_verdict_does_not_outlast_an_edit_that_could_change_it(before, after, release, verified):
    release(f'types = ["nvfp4"]\n{before}', verify="full")
    assert release(f'types = ["nvfp4"]\n{after}', verify="full").builds[0].edited and len(verified) == 2


def test_nor_a_change_of_the_source_but_for_its_card(release, verified, folder):
    release('types = ["f16"]', verify="full")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    assert release('types = ["f16"]', verify="full").builds[0].edited and len(verified) == 1
    tiny.edit_json(folder / "tokenizer_config.json", model_max_length=77)  # no key of the file changes
    assert release('types = ["f16"]', verify="full").builds[0].edited and len(verified) == 2


def test_a_difference_is_accepted_by_name_and_the_card_says_so(release, folder, dist, tmp_path, monkeypatch):
    tiny.edit_json(folder / "config.json", auto_map={"AutoModel": "modeling_acme.Model"}, embedding_scale=12.0)
    (name,) = re.findall(r'accept = \["(.*?)"\]', release('types = ["q8_0"]', "failed").error)
    (tmp_path / "card.md").write_text("{{ title }}")
    adapters.train(folder, tmp_path / "lora")
    keys = f'accept = ["{name}"]\n{BRIEFLY}context_length = 200\n'
    keys += 'types = ["q8_0", { memory = "502MB", accept = ["output.weight"] }]\n'
    model = release(f'{keys}[[model.adapter]]\nsource = "lora"\nname = "L"', verify="exact")
    assert [build.accepted for build in model.builds[:2]] == [[name]] * 2
    assert [each.subject for each in model.diagnostics if each.code == "needless-accept"] == ["output.weight"]
    assert_commands_reproduce(dist, tmp_path, monkeypatch)

    release(f'{keys}card_template = "card.md"')
    assert re.search(
        rf"## Differences from the source.*\*\*{name}\*\*.*embedding", (dist / "README.md").read_text(), re.DOTALL
    )
    assert name in release(keys.partition("\n")[2], "failed").error
    assert release(f'accept = ["{name}"]\ntypes = ["f16"]', out="old", version=1).builds[0].accepted == [name]
    assert release('types = ["f16"]', out="again", source="old/T-GGUF/T-F16.gguf").builds[0].accepted == [name]


def test_a_fresh_runner_edits_the_files_that_are_on_the_hub(hub, clean, tmp_path):
    hub.add("org/tiny", clean)

    def published(keys):
        recipe = recipe_in(tmp_path, f'verify = "none"\ntypes = ["q4_0"]\n{keys}', "org/tiny")
        environment = hub.env | {"HF_TOKEN": TOKEN}
        (model,) = run_json("gguf-publish", recipe, "--out", tmp_path / "dist", env=environment, schema="publish")[
            "models"
        ]
        shutil.rmtree(tmp_path / "dist")
        return model["builds"][0]["edited"], hub.repos["user/T-GGUF"]

    assert not published("")[0]
    hub.repos["org/tiny"]["chat_template.jinja"] = TEMPLATE.encode()
    hub.repos["user/T-GGUF"]["README.md"] += b"\nThanks to all.\n"
    is_edited, files = published('general_description = "Better"')
    assert is_edited and TEMPLATE.encode() in files["T-Q4_0.gguf"] and b"Better" in files["T-Q4_0.gguf"]
    assert files["README.md"].endswith(b"\nThanks to all.\n") and b"[{prompt}]" in files["README.md"]
    download = re.findall(r"^hf download.*", files["README.md"].decode(), re.MULTILINE)[0]
    run(*shlex.split(download), env=hub.env, cwd=tmp_path)
    assert (tmp_path / "T-Q4_0.gguf").read_bytes() == files["T-Q4_0.gguf"]


@pytest.mark.parametrize(
    ("keys", "version", "message"),
    [
        ('types = ["q8_0"]\nchat_template = "x"', 1, "chat_template needs schema_version = 2"),
        ("types = [{ target_bpw = 4 }]", 1, "a table in types needs schema_version = 2"),
        ("", 2, "asks for no file"),
        ('types = ["q4_k", "q4_k_m"]', 2, "twice: Q4_K_M"),
        ('types = [{ type = "q4_0", target_size = "1G" }]', 2, "needs one of"),
        ('types = [{ label = "X" }]', 2, "needs one of"),
        ('types = [{ type = "q4_0", architecture = "llama" }]', 2, "Set it for the model"),
        ('types = [{ type = "q4_0", label = "imatrix" }]', 2, "Change the label"),
        ('types = [{ type = "q4_0", labl = "X" }]', 2, "labl"),
        ('memory = ["much"]', 2, "not a size"),
        ('types = ["q8_0"]', 4, "schema_version"),
    ],
)
def test_a_bad_recipe_is_refused(keys, version, message, tmp_path):
    with pytest.raises(Error, match=message):
        publish(recipe_in(tmp_path, keys, version=version), tmp_path, upload=False)


def test_a_key_for_the_other_kind_of_source_is_refused(release, clean_gguf):
    assert "no use for keep" in release('types = ["q8_0"]\nkeep = ["attn_q"]', "failed").error
    assert "no use for fuse_qkv" in release('types = ["q8_0"]\nfuse_qkv = true', "failed", source=clean_gguf).error
    with pytest.raises(Error, match="a GGUF file as the source needs schema_version = 2"):
        release('types = ["q8_0"]', source=clean_gguf, version=1)
