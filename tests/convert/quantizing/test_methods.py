"""The parts of GPTQ, YAQA and a budget, each against the quantity that it is meant to lower or predict."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from gguf_tools.codecs import encodable_type
from gguf_tools.codecs.coding import decode, encode
from gguf_tools.container import types
from gguf_tools.planning.importance import column_weights
from gguf_tools.tensors.input_transform import InputTransform
from hf2gguf import Error, convert
from hf2gguf.measuring.fisher import _with_flips
from hf2gguf.measuring.hessians import Hessian, Hessians
from hf2gguf.quantizing import damping, gptq, yaqa
from hf2gguf.quantizing.ldl import block_ldl
from hf2gguf.quantizing.on_device.layouts import LAYOUTS
from hf2gguf.running.devices import Device, open_device
from hf2gguf.running.sites import Site
from hf2gguf.text.chunks import BUILT_IN_TEXT as TEXT
from tests.support import ggufs, libllama, metrics, tiny

SLOW_TO_COMPILE = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_s", "iq3_xxs", "iq3_s"]
CPU = open_device("cpu")
WEIGHTS = np.random.default_rng(0).normal(size=(120, 256)).astype(np.float32)


class WithoutKernels(Device):
    is_host = False


IN_TORCH = WithoutKernels(CPU.place, "torch")
each_layout = pytest.mark.parametrize("kind", LAYOUTS, ids=lambda kind: kind.name)


def correlated(tokens, seed, width=256):
    mixing, random = np.random.default_rng(1).normal(size=(24, width)), np.random.default_rng(seed)
    return (random.normal(size=(tokens, 24)) @ mixing + random.normal(size=(tokens, width))).astype(np.float32)


def hessian_of(inputs):
    (hessian := Hessian(inputs.shape[1])).add(torch.from_numpy(inputs))
    return hessian


def encoder(kind, matrix, device=CPU):
    return gptq.GptqQuantizer(SimpleNamespace(type=kind), block_ldl(matrix[None], device), ThreadPoolExecutor(1)).encode


def damped(hessian, router=None):
    return damping.damped(hessian, router, Site("w", None, slice(None)))


def by_gptq(kind, matrix, weights=WEIGHTS, device=CPU):
    """The blocks, and the values whose errors were passed on."""
    rows = torch.from_numpy(weights)[None]
    return [each[0].numpy() for each in encoder(kind, matrix, device)(rows, rows)]


def with_yaqa(weights):
    gradients = correlated(2000, seed=2, width=120)
    band = yaqa.band_of((gradients.T @ gradients).astype(np.float64))
    encode = encoder(types.Q4_0, damped(hessian_of(correlated(2000, seed=3))))
    return yaqa.encode_in_steps(torch.from_numpy(weights)[None], [band], encode).blocks[0].numpy()


def errors(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)) - WEIGHTS


def output_error(kind, blocks):
    return np.square(correlated(2000, seed=9) @ errors(kind, blocks).T).mean()


@pytest.mark.parametrize(
    "name", ["iq4_nl", "iq4_xs", "iq2_xs", *(pytest.param(it, marks=pytest.mark.sweep) for it in SLOW_TO_COMPILE)]
)
def test_gptq_lowers_the_error_of_an_iq_type_on_other_inputs(name):
    kind = encodable_type(name)
    matrix = damped(hessian_of(correlated(2000, seed=2)))
    blocks, meant = by_gptq(kind, matrix)
    plain = encode(kind, WEIGHTS, column_weights(matrix.diagonal().numpy()))
    assert output_error(kind, blocks) < 0.6 * output_error(kind, plain)

    # The blocks hold the very values whose errors were passed on.
    assert np.allclose(errors(kind, blocks) + WEIGHTS, meant, atol=1e-4)


@pytest.mark.parametrize("name", ["q4_k", "q3_k", "q5_0"])
def test_a_span_makes_up_for_the_errors_of_other_spans(name):
    """The inputs of two spans are nearly the same, and within a span they are independent. The last span is short."""
    kind, random = encodable_type(name), np.random.default_rng(0)
    rest = 64 if kind.block == 32 else 0
    weights = random.normal(size=(70, 512 + rest)).astype(np.float32)
    shared, own = random.normal(size=(8000, 256)), random.normal(size=(8000, 512 + rest))
    inputs = (np.hstack([shared, 2 * shared, 0 * shared[:, :rest]]) + 0.1 * own).astype(np.float32)
    hessian = torch.from_numpy(inputs.T @ inputs)
    blocks, meant = by_gptq(kind, hessian, weights)
    assert np.allclose(decode(kind, blocks), meant, atol=1e-4)
    # The louder span is rounded first, so only the other's error is left: a fifth of the two together.
    found, plain = (np.square(inputs @ (decode(kind, it) - weights).T).mean() for it in (blocks, encode(kind, weights)))
    assert found / plain == pytest.approx(0.2, abs=0.05)


@each_layout
def test_torch_rounds_as_well_as_our_kernels(kind):
    matrix = damped(hessian_of(correlated(2000, seed=2)))
    (blocks, meant), (ours, _) = (by_gptq(kind, matrix, device=device) for device in (IN_TORCH, CPU))
    assert np.allclose(errors(kind, blocks) + WEIGHTS, meant, atol=1e-5)
    assert output_error(kind, blocks) < 1.05 * output_error(kind, ours)


@each_layout
def test_torch_takes_odd_rows_and_refuses_what_does_not_fit(kind):
    matrix, odd = damped(hessian_of(correlated(2000, seed=2))), WEIGHTS[:6].copy()
    odd[0], odd[1], odd[2], odd[3], odd[4] = 0, 1, -1, abs(odd[3]) + 3, odd[4] * 1e-6
    blocks, meant = by_gptq(kind, matrix, odd, IN_TORCH)
    assert np.allclose(gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)), meant, atol=1e-5)
    assert (np.linalg.norm(meant - odd, axis=1) <= 0.5 * np.linalg.norm(odd, axis=1) + 1e-4).all()
    tensor = SimpleNamespace(type=kind, name="w", source=SimpleNamespace(origin="w"))
    quantizer = gptq.GptqQuantizer(tensor, block_ldl(matrix[None], IN_TORCH), None)
    for value, cause in (np.nan, "NaN"), (np.inf, "infinity"), (1e30, "too large"):
        odd[5, 9] = value
        with pytest.raises(Error, match=cause):
            quantizer.encode(*[torch.from_numpy(odd)[None]] * 2)


@pytest.mark.parametrize("device", [CPU, IN_TORCH], ids=["kernels", "torch"])
def test_each_matrix_of_a_stack_has_its_own_hessian(device):
    """The louder span differs, and so does the order of rounding."""
    sizes = np.repeat([[1, 3], [3, 1]], [256, 64], axis=1).astype(np.float32)
    matrices = [damped(hessian_of(correlated(2000, seed, 320) * sizes[seed])) for seed in range(2)]
    weights = torch.randn(2, 40, 320, generator=torch.Generator().manual_seed(0))
    ldl = block_ldl(torch.stack(matrices), device)
    together = gptq.GptqQuantizer(SimpleNamespace(type=types.Q4_0), ldl, ThreadPoolExecutor(1)).encode(weights, weights)
    for matrix, own, blocks in zip(matrices, weights, together.blocks, strict=True):
        assert (by_gptq(types.Q4_0, matrix, own.numpy(), device)[0] == blocks.numpy()).mean() > 0.95


def test_a_hessian_is_the_sum_of_all_its_rows():
    inputs = torch.from_numpy(correlated(1300, seed=2, width=1100))
    hessian = Hessian(1100)
    for rows in inputs.split([3, 600, 500, 100, 97]):
        hessian.add(rows)
    assert torch.allclose(hessian.matrix(), inputs.T @ inputs, atol=0.05) and hessian.count == 1300


def test_a_transformed_hessian_is_that_of_the_transformed_inputs():
    inputs, scales = correlated(300, seed=2), np.random.default_rng(0).choice([-4, -1, 0.5, 1], (2, 256))
    transform = InputTransform(scales.astype(np.float32), 64)
    before, after = (torch.from_numpy(rows.T @ rows) for rows in (inputs, transform.of_inputs(inputs, 1)))
    assert torch.allclose(damping.transformed(before, transform, expert=1), after, atol=0.05)


def test_the_first_token_of_attention_is_spared():
    sink, errors_of_sink = 0.1 * np.random.default_rng(5).normal(size=256).astype(np.float32), []
    for with_sinks in {"w"}, ():
        hessians = Hessians({"w"}, with_sinks)
        for seed in range(4):
            hessians.before("w", 0, torch.from_numpy(np.vstack([sink, correlated(511, seed)]))[None])
        blocks, _ = by_gptq(types.Q4_0, damped(hessians.found["w", 0]))
        errors_of_sink.append(np.square(errors(types.Q4_0, blocks) @ sink).mean())
    assert errors_of_sink[0] < 0.1 * errors_of_sink[1]


def test_a_massive_activation_can_be_rotated():
    inputs = correlated(2000, seed=2)
    inputs[0, 7] = 1e8
    matrix = damping.transformed(damped(hessian_of(inputs)), InputTransform(np.ones((1, 256), np.float32), 256), 0)
    (span,) = block_ldl(matrix[None], CPU).spans
    assert np.isfinite(span.host_factors(types.Q4_K)[0].upper).all() and span.device_factors.upper.isfinite().all()


def test_an_expert_with_few_tokens_gains_from_the_routers_hessian():
    few, router = hessian_of(correlated(8, seed=2)), hessian_of(correlated(2000, seed=3))
    alone, shrunk = (output_error(types.Q4_0, by_gptq(types.Q4_0, damped(few, it))[0]) for it in (None, router))
    assert shrunk < 0.7 * alone


def test_rows_make_up_for_each_other_where_their_gradients_go_together():
    apart = by_gptq(types.Q4_0, damped(hessian_of(correlated(2000, seed=3))))[0]
    together = with_yaqa(WEIGHTS)
    other_gradients, inputs = correlated(500, seed=4, width=120), correlated(500, seed=5)
    costs = [np.square(other_gradients @ errors(types.Q4_0, it) @ inputs.T).mean() for it in (together, apart)]
    assert costs[0] < 0.75 * costs[1]


def test_a_small_row_that_makes_up_for_large_ones_stays_itself():
    sizes = np.where(np.arange(120) % 10, 1, 0.01).astype(np.float32)[:, None]
    blocks = with_yaqa(WEIGHTS * sizes)
    missed = errors(types.Q4_0, blocks) + WEIGHTS - WEIGHTS * sizes
    assert (np.linalg.norm(missed, axis=1) < 0.5 * np.linalg.norm(WEIGHTS * sizes, axis=1)).all()


def test_a_routers_gradient_predicts_how_often_noise_changes_the_experts():
    torch.manual_seed(0)
    logits, used = torch.randn(100_000, 32), 8
    best = logits.topk(used + 1)
    gap = (best.values[:, -2] - best.values[:, -1]).mean()

    def flips(size):
        noisy = (logits + size * torch.randn_like(logits)).topk(used).indices
        return (noisy[:, :, None] != best.indices[:, None, :used]).all(2).sum(1).float().mean()

    added = _with_flips(used, logits, torch.ones_like(logits)) - 1
    predicted = added.square().sum(1).mean() / 2 * gap**2 * (1.5**2 - 0.5**2)
    assert flips(1.5 * gap) - flips(0.5 * gap) == pytest.approx(predicted, rel=0.25)


def test_a_tied_embedding_is_calibrated_as_the_head(tmp_path, out):
    folder = tiny.build(tmp_path / "model", tie_word_embeddings=True)
    report = convert(folder, out, outtype="q4_0", token_embedding_type="q4_0", calibrate=TEXT, chunks=1)
    assert "calibrated" in next(it.reason for it in report.tensors if it.name == "token_embd.weight")


def test_a_budget_avoids_coarse_inputs_where_they_have_outliers(tmp_path, out):
    """One channel is 300 times the rest and feeds nothing, so only llama.cpp's rounding of the input sees it."""

    def with_outlier(tensors):
        for layer in "model.layers.0.", "model.layers.1.":
            tensors[layer + "post_attention_layernorm.weight"][3] *= 300
            for name in "gate", "up":
                tensors[f"{layer}mlp.{name}_proj.weight"][:, 3] = 0

    folder = tiny.build(tmp_path / "model", hidden_size=256, intermediate_size=256)
    tiny.edit_tensors(folder, with_outlier)
    found = {}
    for kind in "q5_k", "q5_0":
        convert(folder, out, outtype="f32", tensor_types={"ffn_(up|gate)": kind})
        found[kind] = metrics.distance(libllama.logits(out, tiny.TOKENS), tiny.logits(folder))
    assert found["q5_0"] < 0.7 * found["q5_k"]

    convert(folder, out, target_bpw=6, calibrate="builtin", chunks=4)
    assert not {kind for name, kind in ggufs.types(out).items() if "ffn_up" in name} & {
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_XS",
    }


def test_a_budget_takes_a_ternary_type_where_that_is_exact(tmp_path, out):
    folder = tiny.build(tmp_path / "model", hidden_size=256, intermediate_size=256)
    tiny.edit_tensors(folder, lambda it: [it[name].sign_().mul_(1 / 16) for name in it if "mlp" in name])
    assert not convert(folder, out, target_bpw=6).warnings
    assert {kind for name, kind in ggufs.types(out).items() if "ffn_up" in name} == {"TQ1_0"}


@pytest.mark.sweep
def test_a_budget_reaches_the_grid_types_only_with_importance(tmp_path, out):
    folder = tiny.build(tmp_path / "model", hidden_size=256, intermediate_size=512)
    with pytest.raises(Error, match="add --calibrate"):
        convert(folder, out, target_bpw=2.3)
    distances = []
    for bits in 1.9, 2.3, 3.0:
        assert convert(folder, out, target_bpw=bits, calibrate=TEXT, chunks=2).bits_per_weight <= bits
        assert any(kind.startswith(("IQ1", "IQ2")) for kind in ggufs.types(out).values())
        distances.append(metrics.distance(libllama.logits(out, tiny.TOKENS), tiny.logits(folder)))
    assert distances == sorted(distances, reverse=True)
