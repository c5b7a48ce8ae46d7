"""The parts of GPTQ, YAQA and a budget, each against the quantity that it is meant to lower or predict."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from gguf_tools.codecs import encodable_type
from gguf_tools.codecs.coding import encode
from gguf_tools.container import types
from hf2gguf import Error, convert
from hf2gguf.measuring.fisher import _with_flips
from hf2gguf.measuring.hessians import Hessian
from hf2gguf.quantizing import gptq, yaqa
from hf2gguf.running.devices import open_device
from hf2gguf.running.sites import Site
from hf2gguf.text.chunks import BUILT_IN_TEXT as TEXT
from tests.support import ggufs, libllama, metrics, tiny

SLOW_TO_COMPILE = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_s", "iq3_xxs", "iq3_s"]
CPU = open_device("cpu")
WEIGHTS = np.random.default_rng(0).normal(size=(120, 256)).astype(np.float32)


def correlated(tokens, seed, width=256):
    mixing, random = np.random.default_rng(1).normal(size=(24, width)), np.random.default_rng(seed)
    return (random.normal(size=(tokens, 24)) @ mixing + random.normal(size=(tokens, width))).astype(np.float32)


def hessian_of(inputs):
    (hessian := Hessian()).add(torch.from_numpy(inputs))
    return hessian


def quantizer(kind, hessian, router=None):
    factor = gptq.ldl_factor(gptq.damped(hessian, router, Site("w", None, slice(None))), gptq.group_width(kind), CPU)
    return gptq.GptqQuantizer(SimpleNamespace(type=kind), factor, ThreadPoolExecutor(1))


def with_yaqa(weights):
    gradients = correlated(2000, seed=2, width=120)
    steps = yaqa.row_steps((gradients.T @ gradients).astype(np.float64), 0)
    encode = quantizer(types.Q4_0, hessian_of(correlated(2000, seed=3))).encode
    return yaqa.encode_in_steps(weights, [steps], types.Q4_0, encode)


def errors(kind, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind.id)) - WEIGHTS


def output_error(kind, blocks):
    return np.square(correlated(2000, seed=9) @ errors(kind, blocks).T).mean()


@pytest.mark.parametrize(
    "name", ["iq4_nl", "iq4_xs", "iq2_xs", *(pytest.param(it, marks=pytest.mark.sweep) for it in SLOW_TO_COMPILE)]
)
def test_gptq_lowers_the_error_of_an_iq_type_on_other_inputs(name):
    kind = encodable_type(name)
    tuned = quantizer(kind, hessian_of(correlated(2000, seed=2)))
    plain = encode(kind, WEIGHTS, tuned.factor.importance)
    assert output_error(kind, tuned.encode(WEIGHTS, WEIGHTS)) < 0.6 * output_error(kind, plain)

    # The blocks hold the very values whose errors were passed on.
    meant = tuned.round_columns(WEIGHTS, tuned.factor)
    assert np.allclose(errors(kind, tuned.encode(WEIGHTS, WEIGHTS)) + WEIGHTS, meant, atol=1e-4)


def test_an_expert_with_few_tokens_gains_from_the_routers_hessian():
    few, router = hessian_of(correlated(8, seed=2)), hessian_of(correlated(2000, seed=3))
    alone, shrunk = (
        output_error(types.Q4_0, quantizer(types.Q4_0, few, it).encode(WEIGHTS, WEIGHTS)) for it in (None, router)
    )
    assert shrunk < 0.7 * alone


def test_rows_make_up_for_each_other_where_their_gradients_go_together():
    apart = quantizer(types.Q4_0, hessian_of(correlated(2000, seed=3))).encode(WEIGHTS, WEIGHTS)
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
