"""gguf-check and gguf-requant on projectors, held against libmtmd."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from gguf_tools import Error, check, requantize
from gguf_tools.container.reader import read_gguf
from gguf_tools.container.values import Kind, array, scalar
from gguf_tools.planning.plan import Plan, kept
from gguf_tools.runtimes.mixes import MIXES
from gguf_tools.runtimes.projectors import RECORDS, audio
from gguf_tools.tensors.from_gguf import sources_of
from gguf_tools.writing.write_plan import write_plans
from hf2gguf import convert, convert_adapter
from hf2gguf.opening.loading import load
from hf2gguf.opening.projector import map_projector
from hf2gguf.options import MappingOptions, SourceOptions
from hf2gguf.verifying.samples import medium_for
from tests.support import adapters, families, ggufs, libllama, libmtmd, metrics, packers, projectors, tiny
from tests.support.commands import LLAMA_CPP, run, run_json

# Q8_0 is 0.5% off in each matrix, and its matmuls round their input as much. Four bits are 9% off.
LIMITS = {"q8_0": 0.05, "q4_0": 0.5, "q4_k_m": 0.5}
# One row for each file of convert/projectors, and those that give other projector types.
ONE_OF_EACH = [next(iter(module.ROWS)) for module in projectors.MODULES.values()]
ONE_OF_EACH += ["glm5_next", "minicpmv4_7", "minicpm_ocr", "lighton_ocr", "qwen2_5_vl"]


class Pair(NamedTuple):
    folder: Path
    text: Path
    projector: Path
    media: list

    def run(self, projector):
        return libmtmd.embeddings(projector, self.text, self.media)

    def loads(self, projector):
        return libmtmd.embeddings(projector, self.text, []) is not None


def pair_of(name, where):
    folder = projectors.build(name, where)
    projectors.convert_accepting(folder, where / "text.gguf", outtype="f32", with_mmproj=True, mmproj_type="f32")
    probes = map_projector(load(folder, SourceOptions()), MappingOptions()).model.probes
    media = [medium_for(probe) for probe in {type(probe): probe for probe in reversed(probes)}.values()]
    return Pair(folder, where / "text.gguf", where / "mmproj-text.gguf", media)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return pair_of("idefics3", tmp_path_factory.mktemp("smol"))


def with_keys(source, target, keys):
    file = read_gguf(source)
    tensors = [kept(name, tensor) for name, tensor in sources_of(file).items()]
    write_plans([{target: Plan(file.header.metadata | keys, tensors)}])
    return target


def distance(found, expected):
    return max(metrics.distance(rows, wanted) for rows, wanted in zip(found, expected, strict=True))


def quantized(path):
    return {name for name, kind in ggufs.types(path).items() if kind not in ("F32", "F16")}


def test_every_type_that_libmtmd_runs_is_known():
    names = set(re.findall(r'\{\s*PROJECTOR_TYPE_\w+,\s*"(.+?)"', (LLAMA_CPP / "tools/mtmd/mtmd-impl.h").read_text()))
    make_audio = {name for name in names if name.endswith("_gen")} | {"chatterbox", "kokoro", "soprano", "tiny_voca"}
    assert {*RECORDS["vision"], *RECORDS["audio"], *audio.UNRECORDED} == names - make_audio - {"gemma3na"}


@pytest.mark.sweep
@pytest.mark.parametrize("name", projectors.ROWS)
def test_a_right_projector_passes_and_fits(name, convert_hf_to_gguf, tmp_path):
    pair = pair_of(name, tmp_path)
    paths = (
        [pair.projector]
        if projectors.ROWS[name].unlike_upstream
        else [pair.projector, convert_hf_to_gguf(pair.folder, "--mmproj")]
    )
    for path in paths:
        report = check(path, text_model=pair.text)
        assert report.problems == [] and report.fits_text_model
        assert [warning for warning in report.warnings if "tokens that" not in warning] == []  # a tiny vocabulary


@pytest.mark.parametrize("name", projectors.sample("idefics3", among=ONE_OF_EACH))
def test_a_missing_key_fails_if_libmtmd_refuses_it(name, tmp_path, out):
    pair = pair_of(name, tmp_path)
    out.parent.mkdir()
    keys = [key for key in ggufs.keys(pair.projector) if key.startswith("clip.")]
    refused = []
    for key in keys:
        problems = check(ggufs.without(pair.projector, out, key), data=False).problems
        if not pair.loads(out):
            refused.append(key)
            # MiniCPM's default scale_factor asks for a second merger.
            assert key in str(problems) or "Missing tensors: v.vit_merger" in str(problems)
        elif problems:
            assert pair.run(out) is None, key
    assert len(refused) > 6


@pytest.mark.sweep
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_missing_tensor_fails_if_libmtmd_refuses_it_or_crashes(name, tmp_path, out):
    pair = pair_of(name, tmp_path)
    out.parent.mkdir()
    expected, missed, harmless = pair.run(pair.projector), [], []
    names = [tensor for tensor in ggufs.types(pair.projector) if not tensor.endswith(("_min", "_max"))]
    for tensor in {re.sub(r"blk\.\d+", "", tensor): tensor for tensor in reversed(names)}.values():
        problems, found = check(ggufs.without(pair.projector, out, tensor), data=False).problems, pair.run(out)
        if found is None and not problems:
            missed.append(tensor)
        elif problems and found is not None and all(map(np.array_equal, found, expected)):
            harmless.append(tensor)
    assert (missed, harmless) == ([], [])


BAD_VALUES = {
    "clip.projector_type": (scalar(Kind.STRING, "idefics9"), "no vision projector of the type idefics9"),
    "clip.use_silu": (scalar(Kind.BOOL, True), "both true"),
    "clip.vision.block_count": (scalar(Kind.UINT32, 2**31 - 1), "Missing tensors: v.blk.2."),
    "clip.vision.embedding_length": (scalar(Kind.UINT32, 0), "is 0"),
    "clip.vision.feed_forward_length": (scalar(Kind.INT32, 96), "not of the type UINT32"),
    "clip.vision.attention.layer_norm_epsilon": (scalar(Kind.FLOAT64, 1e-6), "not of the type FLOAT32"),
    "clip.vision.image_size": (scalar(Kind.UINT32, 8193), "0 to 8192"),
    "clip.vision.patch_size": (scalar(Kind.UINT32, 0), "1 to 65535"),
    "clip.vision.projector.scale_factor": (scalar(Kind.UINT32, 0), "1 to 65535"),
    "clip.vision.image_mean": (array(Kind.FLOAT32, [0.5]), "fewer than three"),
    "clip.vision.image_std": (scalar(Kind.FLOAT32, 0.5), "not an array"),
    "clip.vision.image_grid_pinpoints": (array(Kind.INT32, [32, 32, 64]), "pairs"),
    "clip.vision.feature_layer": (array(Kind.INT32, [3]), "has layer 3"),
}


def test_values_that_libmtmd_refuses(smol, tmp_path):
    assert smol.loads(smol.projector) and check(smol.projector).passed
    for key, (value, words) in BAD_VALUES.items():
        path = with_keys(smol.projector, tmp_path / "bad.gguf", {key: value})
        assert words in str(check(path).problems) and not smol.loads(path), key


@pytest.mark.sweep
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_size_of_zero_or_of_another_type_fails_if_libmtmd_refuses_it(name, tmp_path, out):
    pair = pair_of(name, tmp_path)
    out.parent.mkdir()
    sizes = {key: it for key, it in ggufs.keys(pair.projector).items() if key.startswith("clip.") and type(it) is int}
    changes = [(key, it) for key in sizes for it in (scalar(Kind.UINT32, 0), scalar(Kind.UINT64, sizes[key]))]
    missed = [
        (key, value.decode())
        for key, value in changes
        if check(with_keys(pair.projector, out, {key: value}), data=False).passed and not pair.loads(out)
    ]
    assert changes and missed == []


def test_a_missing_tensor_and_a_stray_scale(smol, tmp_path):
    path = ggufs.without(smol.projector, tmp_path / "bad.gguf", "v.blk.1.attn_k.weight")
    assert check(path).problems == ["Missing tensors: v.blk.1.attn_k.weight."] and smol.run(path) is None
    tensors = {name: ggufs.values(smol.projector, name) for name in ("mm.model.fc.weight",)}
    ggufs.write(path, tensors | {"mm.model.fc.scale": np.ones(1, np.float32)}, "clip")
    assert "libmtmd applies no scales" in str(check(path).problems)


def test_a_text_model_of_another_width(smol, tmp_path):
    wider = with_keys(smol.text, tmp_path / "wider.gguf", {"llama.embedding_length": scalar(Kind.UINT32, 4096)})
    assert check(smol.projector, text_model=smol.text).fits_text_model
    assert check(smol.projector, text_model=wider).problems[0].endswith("the text model takes 4096.")


@pytest.mark.sweep
def test_the_command_says_whether_it_fits(smol, tmp_path):
    done = run("gguf-check", smol.projector, "--text-model", smol.text)
    assert "It fits" in done.stdout and "warning: libmtmd marks" in done.stdout and "<global-img>" in done.stdout
    narrow = convert(tiny.build(tmp_path / "narrow", "llama", hidden_size=32), tmp_path / "narrow.gguf").output
    report = run_json("gguf-check", smol.projector, "--text-model", narrow, schema="check", code=3)
    assert report["fits_text_model"] is False and report["problems"][0].endswith("the text model takes 32.")
    assert libmtmd.embeddings(smol.projector, narrow, []) is None
    with pytest.raises(Error, match="is not a text model"):
        check(smol.text, text_model=smol.projector)
    with pytest.raises(Error, match="is no projector, adapter, MTP head or draft model"):
        check(smol.text, text_model=smol.text)


@pytest.mark.sweep
def test_deepstack_and_rope_across_models(tmp_path_factory):
    names = ("qwen3_vl", "qwen3_5", "qwen2_vl", "granite4_vision", "idefics3")
    pairs = {name: pair_of(name, tmp_path_factory.mktemp(name)) for name in names}
    fits = {(a, b): check(pairs[a].projector, text_model=pairs[b].text) for a in names for b in names}
    for (a, b), report in fits.items():
        assert report.passed == pairs[b].loads(pairs[a].projector), (a, b)
    assert not fits["qwen3_vl", "qwen2_vl"].passed and not fits["granite4_vision", "idefics3"].passed
    assert fits["qwen2_vl", "idefics3"].passed and "M-RoPE" in str(fits["qwen2_vl", "idefics3"].warnings)


@pytest.mark.parametrize("name", projectors.sample("gemma3"))
def test_only_matmuls_are_quantized(name, tmp_path):
    pair = pair_of(name, tmp_path)
    expected, uses = pair.run(pair.projector), libmtmd.uses(pair.projector, pair.text, pair.media)
    # F16 fits rows of any length, so it shows every tensor that would be chosen in a model of another size.
    requantize(pair.projector, half := tmp_path / "half.gguf", type="f16")
    chosen = {tensor for tensor, kind in ggufs.types(half).items() if kind == "F16"}
    assert chosen and all(uses[tensor] <= {("MUL_MAT", 0), ("MUL_MAT_ID", 0)} for tensor in chosen)
    fitting = {tensor for tensor in chosen if ggufs.shapes(pair.projector)[tensor][-1] % 32 == 0}
    for kind, limit in LIMITS.items():
        requantize(pair.projector, again := tmp_path / "again.gguf", type=kind)
        projectors.convert_accepting(pair.folder, direct := tmp_path / "direct.gguf", outtype=kind, mmproj=True)
        for path in (again, direct):
            assert quantized(path) == fitting and check(path, text_model=pair.text).problems == []
            assert 0 < distance(pair.run(path), expected) < limit, kind


def test_a_projector_is_not_split(smol, out):
    with pytest.raises(Error, match="one file"):
        requantize(smol.projector, out, split_max_tensors=5)


@pytest.mark.parametrize(
    "packer", [pytest.param(name, marks=() if name == "nvfp4" else pytest.mark.sweep) for name in packers.PACKERS]
)
@pytest.mark.parametrize("name", projectors.sample("idefics3", among=["idefics3", "qwen2_5_vl", "qwen3_vl", "voxtral"]))
def test_a_quantized_tower(name, packer, tmp_path):
    pair = pair_of(name, tmp_path)
    twin = packers.quantize(pair.folder, packers.PACKERS[packer])
    expected = pair.run(projectors.convert_accepting(twin, tmp_path / "twin.gguf", outtype="f32", mmproj=True).output)
    assert distance(pair.run(pair.projector), expected) > 1e-3  # so the tower's weights were packed
    for options in ({}, {"outtype": "q8_0"}, {"fp8_as_q8": True}):
        projectors.convert_accepting(pair.folder, path := tmp_path / "packed.gguf", mmproj=True, **options)
        assert not [tensor for tensor in ggufs.types(path) if tensor.endswith((".scale", ".input_scale"))]
        assert check(path).problems == [] and distance(pair.run(path), expected) < LIMITS["q8_0"], options


@pytest.mark.sweep
@pytest.mark.parametrize("mix", ["q4_k_m", "q5_k_s", "q3_k_l"])
def test_a_mix_is_llama_quantizes(mix, smol, tmp_path):
    wide = {
        name: ggufs.random(256, 256) for name in ggufs.types(smol.projector) if re.search(r"(attn|ffn)_.*weight", name)
    }
    source = ggufs.write(tmp_path / "wide.gguf", wide, "clip")
    libllama.quantize(source, theirs := tmp_path / "theirs.gguf", MIXES[mix.upper()].file_type)
    requantize(source, ours := tmp_path / "ours.gguf", type=mix)
    assert ggufs.types(ours) == ggufs.types(theirs)


@pytest.mark.sweep
def test_an_adapter_and_an_mtp_head_against_their_model(tmp_path):
    folder = families.build("qwen3_5_text", tmp_path)
    families.add_mtp("qwen3_5_text", folder)
    convert(folder, model := tmp_path / "model.gguf", no_mtp=True)
    convert(folder, head := tmp_path / "head.gguf", mtp=True)
    base = convert(tiny.build(tmp_path / "base"), tmp_path / "base.gguf").output
    narrow = convert(tiny.build(tmp_path / "narrow", hidden_size=32), tmp_path / "narrow.gguf").output
    adapters.train(tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj"])
    lora = convert_adapter(tmp_path / "adapter", tmp_path / "lora.gguf", base=tmp_path / "base").output
    assert check(head, text_model=model).passed and check(lora, text_model=base).passed
    assert "architecture qwen35" in check(head, text_model=base).problems[0]
    wider = with_keys(model, tmp_path / "wider.gguf", {"qwen35.embedding_length": scalar(Kind.UINT32, 4096)})
    assert "embedding_length" in check(head, text_model=wider).problems[0]
    assert "has the shape" in check(lora, text_model=narrow).problems[0]
    with pytest.raises(ValueError):
        libllama.logits((narrow, lora), tiny.TOKENS)
