"""Each lane primitive, compiled, against numpy."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gguf_tools.codecs.kernels import lanes
from gguf_tools.codecs.kernels.lanes import WIDTH

NAN, INF = np.nan, np.inf


def per_half(reduce, a):
    return np.repeat(reduce(a.reshape(2, 8), axis=1), 8)


def power_of_two_below(a):
    _, exponent = np.frexp(a)
    powers = np.where(abs(a) < np.finfo(np.float32).tiny, 0, np.ldexp(0.5, exponent))
    return np.where(np.isfinite(a), powers, INF)


# In the order that `compute` gives them.
EXPECTED = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "negate": lambda a, b: -a,
    "abs": lambda a, b: abs(a),
    "a number on the left": lambda a, b: 1 - a,
    "a number on the right": lambda a, b: a / np.float32(0.3),
    "in place": lambda a, b: ((a + b) * b - a) / b,
    "splat": lambda a, b: np.full(WIDTH, np.float32(0.1)),
    "less": lambda a, b: np.where(a < b, 1, 0),
    "less or equal": lambda a, b: np.where(a <= b, 1, 0),
    "greater": lambda a, b: np.where(a > b, 1, 0),
    "minimum": lambda a, b: np.where(np.isnan(a), b, np.minimum(a, b)),
    "maximum": lambda a, b: np.where(np.isnan(a), b, np.maximum(a, b)),
    "rint": lambda a, b: np.rint(a),
    "floor": lambda a, b: np.floor(a),
    "power_of_two_below": lambda a, b: power_of_two_below(a),
    "swap_halves": lambda a, b: np.roll(a, 8),
    "lane": lambda a, b: np.full(WIDTH, a[11]),
    "as_bits": lambda a, b: np.full(WIDTH, np.packbits(a > b, bitorder="little").view("<u2")[0]),
}
OTHERS = ["fma", "max_of_halves", "sum_of_halves"]


@numba.njit(error_model="numpy")
def compute(inputs, out):
    a, b, c = lanes.load(inputs, 0), lanes.load(inputs, WIDTH), lanes.load(inputs, 2 * WIDTH)
    running = a
    running += b
    running *= b
    running -= a
    running /= b
    results = (
        a + b,
        a - b,
        a * b,
        a / b,
        -a,
        abs(a),
        1 - a,
        a / 0.3,
        running,
        lanes.splat(0.1),
        lanes.where(a < b, 1, 0),
        lanes.where(a <= b, 1, 0),
        lanes.where(a > b, 1, 0),
        lanes.minimum(a, b),
        lanes.maximum(a, b),
        lanes.rint(a),
        lanes.floor(a),
        lanes.power_of_two_below(a),
        lanes.swap_halves(a),
        lanes.splat(lanes.lane(a, 11)),
        lanes.splat(lanes.as_bits(a > b)),
        lanes.fma(a, b, c),
        lanes.max_of_halves(a),
        lanes.sum_of_halves(a),
    )
    for index, result in enumerate(results):
        lanes.store(out, index * WIDTH, result)


@numba.njit
def move(floats, sixteen_bytes, eight_bytes, tile):
    """Every offset is odd, so that nothing may count on alignment."""
    lanes.store_bytes(sixteen_bytes, 3, lanes.load(floats, 1))
    lanes.store_8_bytes(eight_bytes, 3, lanes.load(floats, 1))
    lanes.transpose_8x8(floats, 5, 11, tile, 7)


def computed(a, b=0, c=0):
    names = [*EXPECTED, *OTHERS]
    inputs = np.concatenate([np.broadcast_to(np.float32(each), WIDTH) for each in (a, b, c)])
    out = np.empty((len(names), WIDTH), np.float32)
    compute(inputs, out.reshape(-1))
    return dict(zip(names, out, strict=True))


def moved(floats):
    outputs = np.full(24, 99, np.uint8), np.full(24, 99, np.uint8), np.full(9 * WIDTH, -1, np.float32)
    move(np.float32(floats), *outputs)
    return outputs


@pytest.mark.parametrize("name", EXPECTED)
def test_a_primitive_equals_numpy_on_ordinary_and_awkward_values(name):
    awkward = np.float32([0, -0.0, 0.5, 1.5, 2.5, -0.5, -2.5, 1, 4, -7.9, 1e-42, 3e38, 2**23 + 1, INF, -INF, NAN])
    pairs = [(awkward, np.roll(awkward, shift)) for shift in range(WIDTH)]
    pairs += list(10 * np.random.default_rng(0).standard_normal((20, 2, WIDTH), np.float32))
    for a, b in pairs:
        with np.errstate(all="ignore"):
            assert_array_equal(computed(a, b)[name], EXPECTED[name](a, b))


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_nan_gives_the_second_argument(name):
    assert (computed(NAN, 3)[name] == 3).all()
    assert np.isnan(computed(3, NAN)[name]).all()


def test_fma_rounds_once():
    """It recovers what rounding took from a product. float64 holds that product exactly."""
    a, b = np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)
    lost = a.astype(np.float64) * b - a * b
    assert lost.all()
    assert_array_equal(computed(a, b, -(a * b))["fma"], lost)


def test_each_half_is_reduced_by_itself():
    whole_numbers = np.random.default_rng(0).permutation(200)[:WIDTH] - 100  # their sum is exact in any order
    for shift in range(WIDTH):
        a = np.roll(whole_numbers, shift)
        assert_array_equal(computed(a)["max_of_halves"], per_half(np.max, a))
        assert_array_equal(computed(a)["sum_of_halves"], per_half(np.sum, a))


def test_signed_and_unsigned_bytes_are_stored_and_nothing_beside_them():
    numbers = np.array([-128, 255, -1, 0, 1, 127, 128, 200, -127, 254, 15, 16, -16, 64, 77, 3])
    sixteen, eight, _ = moved(np.pad(numbers, (1, 100)))
    assert_array_equal(sixteen, np.pad(numbers % 256, (3, 5), constant_values=99))
    assert_array_equal(eight, np.pad(numbers[:8] % 256, (3, 13), constant_values=99))


def test_a_square_is_transposed_into_a_tile_and_nothing_beside_it():
    floats = np.arange(100)
    square = floats[5 : 5 + 8 * 11].reshape(8, 11)[:, :8]
    expected = np.full((9, WIDTH), -1)
    expected[:8, 7:15] = square.T
    assert_array_equal(moved(floats)[2], expected.reshape(-1))
