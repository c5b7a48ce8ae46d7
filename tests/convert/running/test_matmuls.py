"""Calibration's fast matmuls, against float64."""

import pytest
import torch

from hf2gguf.running import int16_matmul, matmuls

TF32 = 2.0**-11


@pytest.fixture(autouse=True)
def in_int16(monkeypatch):
    monkeypatch.setattr(matmuls, "_GAINS_FROM_INT16", True)
    torch.manual_seed(0)


def assert_close_but_rounded(found, expected):
    """Row by row, so that a large row hides no small one."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert found.shape == expected.shape and errors.mean() > 1e-5 and errors.max() < TF32


@pytest.mark.parametrize("sizes", [(256, 256, 256), (300, 1100, 257), (272, 528, 800)])
@pytest.mark.parametrize("layout", ["rows", "columns", "some columns", "every other"])
def test_a_product(sizes, layout):
    def matrix(rows, columns):
        return {
            "rows": torch.randn(rows, columns),
            "columns": torch.randn(columns, rows).T,
            "some columns": torch.randn(rows, columns + 40)[:, 7 : 7 + columns],
            "every other": torch.randn(rows, 2 * columns)[:, ::2],
        }[layout]

    left, right = matrix(*sizes[:2]), matrix(*sizes[1:])
    left *= torch.logspace(-12, 12, len(left))[:, None]
    assert_close_but_rounded(matmuls.product(left, right), left.double() @ right.double())


@pytest.mark.parametrize("values", [torch.ones(256, 1024), torch.eye(256, 1024), torch.zeros(256, 1024)])
def test_the_largest_sums_do_not_overflow(values):
    assert torch.allclose(matmuls.product(values, -values.T), -values @ values.T, rtol=TF32)


def test_the_kernels_for_avx2_and_avx512_agree(monkeypatch):
    left, right, products = torch.randn(272, 528), torch.randn(528, 800), []
    for has_avx512 in (False, True):
        monkeypatch.setattr(int16_matmul, "_HAS_AVX512", has_avx512)
        products.append(matmuls.product(left, right))
    assert torch.equal(*products)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_row(value):
    left = torch.randn(256, 256)
    left[5, 9] = value
    assert (~matmuls.product(left, torch.randn(256, 256)).isfinite()).any(1).nonzero().tolist() == [[5]]


def test_a_gram_matrix_in_strips():
    rows, panels = torch.randn(700, 400), {0: torch.ones(400, 256), 256: torch.ones(144, 144)}
    matmuls.add_gram(rows, panels)
    expected = rows.double().T @ rows.double() + 1
    for start, panel in panels.items():
        assert (panel - expected[start:, start : start + 256]).norm() < TF32 * panel.norm()


def test_the_gradient_of_the_inputs():
    inputs, weight, gradient = (
        torch.randn(2, 150, 256, requires_grad=True),
        torch.randn(256, 320),
        torch.randn(2, 150, 320),
    )
    matmuls.times_weight(inputs, weight).mul_(2).backward(gradient)
    assert_close_but_rounded(inputs.grad, 2 * gradient.double() @ weight.double().T)


def test_tf32_is_on_only_for_a_device_and_only_meanwhile():
    for place, expected in ("cuda", "high"), ("cpu", "highest"):
        with matmuls._tf32(torch.device(place)):
            assert torch.get_float32_matmul_precision() == expected
        assert torch.get_float32_matmul_precision() == "highest"
