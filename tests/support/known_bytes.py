"""The cases that hold `OUTPUT_VERSION`. Each writes files from seeded or stored inputs, and gives their SHA-256.

`python -m tests.support.known_bytes` records the cases that have no digest yet, among them each new model type of the
tests' rows. It changes a digest only once the version has been raised.
"""

import hashlib
import json
import struct
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

from gguf_tools import requantize
from gguf_tools.codecs.gptq import Factor, encode_gptq
from gguf_tools.container import types
from gguf_tools.runtimes.mixes import MIXES
from gguf_tools.runtimes.targets import plain_names
from hf2gguf import Error, convert, convert_adapter
from tests.support import skeletons

DATA = Path(__file__).parents[1] / "data"
KNOWN = DATA / "known-bytes/digests.json"
WIDTH = 256  # every type's blocks divide it
_SHAPES = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (WIDTH // 2, WIDTH)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), (WIDTH, WIDTH)),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,)),
}
_CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 384, "tie_word_embeddings": False},
    **{"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2},
}
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
# These tensors come from exp or sin in float32, whose last bit depends on the CPU, so their values are left out.
_BY_CPU = {
    "family mistral_large4": "rope_freqs",
    "family muse_spark": "_resid_",
    **dict.fromkeys(("projector qwen2_5_omni", "projector qwen3_omni", "projector qwen3_asr"), "a.position_embd"),
    **dict.fromkeys(("projector gemma4", "projector embedding_gemma2"), "per_dim_"),
}
_CARD = "---\nlicense: mit\nlanguage: [en, de]\ntags: [tiny]\nbase_model: org/Base-1.5B-v0.2\ndatasets: org/text\n---\n"


def _digest(*reports):
    files = [file for report in reports for file in report.files]
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()


def _accepting(source, output, **options):
    try:
        return convert(source, output, **options)
    except Error as refusal:
        if not hasattr(refusal, "names"):
            raise
        return convert(source, output, accept=refusal.names, **options)


def _llama(home, layers=1, replaced=None, **config):
    folder = skeletons.build("family llama", home / "Tiny-Chat-v1.2")  # for its tokenizer
    shapes = {"model.embed_tokens": (384, WIDTH), "lm_head": (384, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in _SHAPES.items()}
    tensors = {f"{name}.weight": skeletons.seeded("BF16", shape, name) for name, shape in shapes.items()}
    if replaced:
        del tensors["model.layers.0.self_attn.v_proj.weight"]
        tensors |= {f"model.layers.0.self_attn.v_proj.{part}": tensor for part, tensor in replaced.items()}
    skeletons.write_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(_CONFIG | {"num_hidden_layers": layers} | config))
    return folder


def _matrix(home, layers=1):
    """In llama.cpp's legacy format."""
    names = [f"blk.{layer}.{name}.weight".encode() for layer in range(layers) for name in _MATRICES]
    entries = [
        struct.pack("<i", len(name)) + name + struct.pack("<ii", 1, WIDTH) + _squares(name).tobytes() for name in names
    ]
    (home / "matrix.dat").write_bytes(struct.pack("<i", len(names)) + b"".join(entries))
    return home / "matrix.dat"


def _squares(seed):
    return (16 * skeletons.noise(seed, WIDTH)) ** 2 + 2**-6


def _with_and_without_a_matrix(make, matrix):
    """The lowest types are refused without one."""
    try:
        return [make(imatrix=matrix), make()]
    except Error as refusal:
        if "Without an importance matrix" not in str(refusal):
            raise
        return [make(imatrix=matrix)]


def _encoder(kind, home):
    def make(**options):
        return _digest(convert(folder, home / "out.gguf", outtype=kind, **options))

    folder = _llama(home)
    return _digest_of_texts(_with_and_without_a_matrix(make, _matrix(home)))


def _mixes(home):
    """The types that each mix picks in a model that is deep enough for its rules. `_encoder` holds their bytes."""

    def make(name, **options):
        report = requantize(source, home / "out.gguf", type=name, mix=True, dry_run=True, **options)
        return [name, report.size_bytes, *(tensor.type for tensor in report.tensors)]

    source, matrix = convert(_llama(home, 16), home / "in.gguf").output, _matrix(home, 16)
    return _digest_of_texts([_with_and_without_a_matrix(partial(make, name), matrix) for name in sorted(MIXES)])


def _digest_of_texts(texts):
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def _header(home):
    (folder := _llama(home)).joinpath("README.md").write_text(_CARD)
    keys = {
        "override_kv": {"general.author": "A", "a.b": 1},
        "special_token_ids": {"eot": 5},
        "chat_template": "{{ 1 }}",
    }
    parts = convert(folder, home / "a.gguf", outtype="q4_k_m", split_max_tensors=5, imatrix=_matrix(home), **keys)
    again = requantize(parts.output, home / "b.gguf", type="nvfp4", prec_a4={"ffn_up": True})
    return _digest(parts, again, convert(folder, home / "c.gguf", vocab_only=True))


def _adapter(home):
    """The factors have few bits, so that merging is exact in whichever order a BLAS adds."""
    base, module = _llama(home), "base_model.model.model.layers.0.self_attn.q_proj"
    (folder := home / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    shapes = {f"{module}.lora_A.weight": (4, WIDTH), f"{module}.lora_B.weight": (WIDTH, 4)}
    tensors = {name: skeletons.seeded("F32", shape, name) for name, shape in shapes.items()}
    skeletons.write_tensors(folder / "adapter_model.safetensors", tensors)
    apart = convert_adapter(folder, home / "lora.gguf", outtype="f16", base=base)
    return _digest(apart, convert(folder, home / "merged.gguf", base=base))


def _checkpoint(folder, home):
    ways = [{}, {"fp8_as_q8": True}, {"outtype": "q5_k_m", "requantize": True}]
    return _digest(*(convert(folder, home / f"{number}.gguf", **way) for number, way in enumerate(ways)))


def _sample(path, home):
    parts = {name: tensor for name, tensor in skeletons.read_tensors(path).items() if name != "values"}
    with safe_open(path, "np") as file:
        folder = _llama(home, replaced=parts, quantization_config=json.loads(file.metadata()["quantization_config"]))
    decoded = _accepting(folder, home / "f32.gguf", outtype="f32", requantize=True)
    return _digest(_accepting(folder, home / "packed.gguf"), decoded)


def _skeleton(name, home):
    folder = skeletons.build(name, home / "model")
    report = _accepting(folder, home / "out.gguf", mmproj=name.startswith("projector"))
    for part in (part for start, part in _BY_CPU.items() if name.startswith(start)):
        for tensor in gguf.GGUFReader(report.output, "r+").tensors:
            if part in tensor.name:
                tensor.data[...] = 0
    return _digest(report)


def _gptq(kind, home):
    """Rounding, with a factor that no BLAS has made."""
    order, upper = np.arange(WIDTH)[::-1].copy(), np.eye(WIDTH) + np.diag(np.full(WIDTH - 8, 0.25), 8)
    factor = Factor(order, upper.astype(np.float32), _squares("hessian"))
    values = skeletons.noise("rows", 16 * WIDTH).reshape(16, WIDTH)
    return hashlib.sha256(encode_gptq(kind, values, [factor]).tobytes()).hexdigest()


def _transforms(home):
    """The rotation gets no matrix, since GPTQ's factors would come from a BLAS."""
    folder = _llama(home)
    scaled = convert(folder, home / "a.gguf", outtype="q4_k", transform="scale", imatrix=_matrix(home))
    return _digest(scaled, convert(folder, home / "b.gguf", outtype="q4_k", transform="hadamard"))


def cases():
    """Each is called with an empty folder."""
    by_gptq = (types.Q4_0, types.Q3_K, types.Q4_K, types.IQ4_NL, types.IQ3_S)
    return {
        **{f"type {kind}": partial(_encoder, kind) for kind in plain_names()},
        "mixes": _mixes,
        "header": _header,
        "adapter": _adapter,
        "transforms": _transforms,
        **{f"checkpoint {it.name}": partial(_checkpoint, it) for it in sorted(DATA.glob("checkpoints/*"))},
        **{f"sample {it.stem}": partial(_sample, it) for it in sorted(DATA.glob("samples/*"))},
        **{name: partial(_skeleton, name) for name in skeletons.stored()},
        **{f"gptq {kind.name.lower()}": partial(_gptq, kind) for kind in by_gptq},
    }


def add_skeletons():
    """One for each model type of the rows that has none."""
    from tests.support import diffusion, families, projectors

    stored = dict(skeletons.stored())
    kinds = {
        "family": (families.ALL_ROWS, families.build),
        "projector": (projectors.ROWS, projectors.build),
        "diffusion": (diffusion.ROWS, diffusion.build),
    }
    for kind, (rows, build) in kinds.items():
        for row in rows:
            if (name := f"{kind} {row.split()[0]}") not in stored:
                with tempfile.TemporaryDirectory() as home:
                    stored[name] = skeletons.skeleton_of(build(row, Path(tempfile.mkdtemp(dir=home))))
    skeletons.store(stored)


def record():
    from gguf_tools.common.version import OUTPUT_VERSION

    add_skeletons()
    known, digests = json.loads(KNOWN.read_text()), {}
    for name, case in cases().items():
        with tempfile.TemporaryDirectory() as home:
            digests[name] = case(Path(home))
    changed = [name for name, digest in digests.items() if known["digests"].get(name, digest) != digest]
    if changed and known["output_version"] >= OUTPUT_VERSION:
        raise SystemExit(f"Raise OUTPUT_VERSION first, since these have other bytes: {', '.join(changed)}.")
    KNOWN.write_text(json.dumps({"output_version": OUTPUT_VERSION, "digests": digests}, indent=1) + "\n")


if __name__ == "__main__":
    record()
