import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gguf_tools.codecs import encodable
from gguf_tools.codecs.coding import decode, encode, encoder_of, is_finite
from gguf_tools.codecs.encoder import BlockEncoder, FloatEncoder
from gguf_tools.container import types
from gguf_tools.planning.importance import column_weights
from tests.support import libllama

# The largest error of one weight, as a share of the largest size among 256.
WORST = {
    "Q8_0": 0.005,
    "Q6_K": 0.035,
    "Q5": 0.08,
    "Q4": 0.16,
    "IQ4": 0.25,
    "Q3_K": 0.35,
    "Q2_K": 0.5,
    "XFP4": 0.34,
    "VFP4": 0.25,
}
# tests/gguf_tools/codecs/test_low_bits.py has the others.
LOW_BITS = ("IQ1", "IQ2", "IQ3", "TQ", "Q1_0", "Q2_0")
USUAL = [kind for kind in encodable() if not kind.name.startswith(LOW_BITS)]
QUANTIZED = [kind for kind in USUAL if kind.block > 1]
each_type = pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)


def their_decode(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id))


def weights(shape):
    random = np.random.default_rng(0)
    size = (96, 768)
    draws = {
        "normal": random.standard_normal(size),
        "heavy tails": random.standard_t(3, size),
        "uneven columns": random.standard_normal(size) * np.exp(random.standard_normal(768) / 2),
    }
    return (0.05 * draws[shape]).astype(np.float32)


@each_type
@pytest.mark.parametrize("shape", ["normal", "heavy tails", "uneven columns"])
@pytest.mark.parametrize("spread", [0, 0.5, 2])
def test_no_more_error_than_ggml(kind, shape, spread):
    values = weights(shape)
    sums = np.exp(spread * np.random.default_rng(1).standard_normal(768)).astype(np.float32)
    both = (
        encode(kind, values, column_weights(sums) if spread else None),
        libllama.ggml_encode(kind, values, sums if spread else None),
    )
    ours, theirs = (((their_decode(kind, blocks) - values) ** 2 * sums).sum() for blocks in both)
    assert ours <= theirs


@each_type
def test_a_massive_activation_costs_no_more_than_in_ggml(kind):
    """Trained models have a few inputs whose squares are a million times the usual."""
    values, sums = weights("normal"), np.ones(768, np.float32)
    sums[[5, 300]] = 2e6, 3e5
    both = encode(kind, values, column_weights(sums)), libllama.ggml_encode(kind, values, sums)
    ours, theirs = (((their_decode(kind, blocks) - values) ** 2 * sums).sum() for blocks in both)
    assert ours <= theirs


@pytest.mark.parametrize("kind", [kind for kind in types.BY_ID.values() if kind.block > 1], ids=lambda kind: kind.name)
def test_every_type_decodes_as_in_ggml(kind):
    blocks = np.random.default_rng(0).integers(0, 0x78, (3, 2 * kind.size), np.uint8)
    if kind == types.Q8_1:  # ggml has no decoder for it; it is Q8_0 with a sum after the scale
        expected = libllama.ggml_decode(types.Q8_0, np.delete(blocks.reshape(6, 36), [2, 3], 1)).reshape(3, -1)
    else:
        expected = libllama.ggml_decode(kind, blocks)
    assert np.allclose(decode(kind, blocks), expected, rtol=1e-5, atol=0)


@each_type
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([0, 1e-42, 1e-20, 1e-8, 1e-5, 1e-2, 1, 300, 3e4, 1e9, 1e37]),
    form=st.sampled_from(["normal", "constant", "positive", "negative", "spike", "half zero"]),
    rows=st.integers(1, 3),
)
def test_awkward_blocks_come_back_close_or_overflow(kind, seed, size, form, rows):
    draw = np.random.default_rng(seed).standard_normal((rows, 256))
    forms = {
        "normal": draw,
        "constant": np.full_like(draw, draw[0, 0]),
        "positive": abs(draw) + 1,
        "negative": -abs(draw) - 1,
        "spike": draw * (np.arange(256) == seed % 256),
        "half zero": draw * (np.arange(256) < 128),
    }
    values = (forms[form] * size).astype(np.float32)
    try:
        blocks = encode(kind, values)
    except OverflowError:
        assert abs(values).max() > 1000
        return
    assert is_finite(kind, blocks)
    error = abs(their_decode(kind, blocks).astype(np.float64) - values).max(axis=1)
    worst = min(it for name, it in WORST.items() if kind.name.startswith(name) or kind.name.endswith(name))
    assert (error <= worst * abs(values).max(axis=1) + (1e-3 if kind == types.NVFP4 else 4e-6)).all()
    assert size or not error.any()
    if size < 1000:
        importance = np.exp(4 * np.random.default_rng(seed).standard_normal(256)).astype(np.float32)
        missed = their_decode(kind, encode(kind, values, column_weights(importance))).astype(np.float64) - values
        typical = np.sqrt(np.average(missed**2, axis=1, weights=importance))
        assert (typical <= worst * abs(values).max(axis=1) + (1e-3 if kind == types.NVFP4 else 4e-6)).all()
    assert np.array_equal(blocks, np.concatenate([encode(kind, row[None]) for row in values]))


@pytest.mark.parametrize("kind", USUAL, ids=lambda kind: kind.name)
def test_a_value_that_is_not_finite_is_refused_wherever_it_is(kind):
    for at in range(0, 768, 7):
        values = weights("normal")[:1]
        values[0, at] = (np.nan, np.inf, -np.inf)[at % 3]
        with pytest.raises(OverflowError):
            encode(kind, values)


@pytest.mark.parametrize("kind", encodable(), ids=lambda kind: kind.name)
def test_an_encoder_is_the_record_for_its_type(kind):
    assert isinstance(encoder_of(kind), BlockEncoder if kind.block > 1 else FloatEncoder)
    assert kind.block == 1 or (encoder_of(kind).levels is None) == kind.name.startswith(("IQ1", "IQ2", "IQ3"))


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_levels_are_where_the_codes_lie(kind):
    """As GPTQ does: far targets show each weight's range, and a target on a level stays there."""
    values, levels = weights("normal"), encoder_of(kind).levels

    def rounded(targets):
        return their_decode(kind, encode(kind, values, targets=targets.astype(np.float32)))

    low, high = rounded(np.full(values.shape, -1e6)), rounded(np.full(values.shape, 1e6))
    if kind.name.startswith("IQ4"):
        low, high = np.where(high > -low, high, low), np.where(high > -low, low, high)
    on_levels = low + (high - low) * np.random.default_rng(0).choice(levels, values.shape)
    assert np.allclose(rounded(on_levels), on_levels, rtol=0, atol=1e-6)
    places = (rounded(values) - low) / (high - low)
    assert abs(places[..., None] - levels).min(axis=-1).max() < 1e-5


@pytest.mark.parametrize(("kind", "dtype"), [(types.F16, np.float16), (types.BF16, ml_dtypes.bfloat16)])
def test_16_bit_floats_round_as_numpy_does(kind, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 1 << 20, np.uint32)
    bits[::2] &= 0xFFFFF000  # ties
    values = bits.view(np.float32)
    with np.errstate(all="ignore"):
        values = values[np.isfinite(values.astype(dtype).astype(np.float32))][None]
    blocks = encode(kind, values)
    assert blocks.tobytes() == values.astype(dtype).tobytes()
    assert np.array_equal(decode(kind, blocks), values.astype(dtype).astype(np.float32))
    with pytest.raises(OverflowError):
        encode(kind, np.array([[3.4e38]], np.float32))


def test_fp8_decodes_as_ml_dtypes_does():
    codes = np.arange(256, dtype=np.uint8)[None]
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert np.array_equal(decode(types.F8_E4M3, codes), expected, equal_nan=True)


@pytest.mark.parametrize(
    "kinds", [USUAL, pytest.param([kind for kind in encodable() if kind not in USUAL], marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("cpu", ["generic", pytest.param("x86-64-v3", marks=pytest.mark.sweep)])
def test_bytes_do_not_depend_on_the_cpu(cpu, kinds, tmp_path, monkeypatch):
    np.save(tmp_path / "values.npy", values := weights("heavy tails"))
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu)
    program = """
import sys, numpy
from gguf_tools.codecs import encodable_type, coding
for kind in map(encodable_type, sys.argv[2:]):
    sys.stdout.buffer.write(coding.encode(kind, numpy.load(sys.argv[1])).tobytes())
"""
    command = [sys.executable, "-c", program, tmp_path / "values.npy", *(kind.name for kind in kinds)]
    plain = subprocess.run(command, capture_output=True, check=True)
    assert plain.stdout == b"".join(encode(kind, values).tobytes() for kind in kinds)
