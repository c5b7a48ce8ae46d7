"""Values worked out from the pinned llama.cpp's `ggml-cuda/quantize.cu`, with the arithmetic beside each.

E2M1 holds 0, 0.5, 1, 1.5, 2, 3, 4 and 6. CUDA's conversions to it and to E4M3 saturate, and take ties to the even code.
"""

import pytest
import torch

from gguf_tools.container.types import MXFP4, NVFP4
from hf2gguf.running.activation_rounding import rounded

U = 2.0**-9  # the smallest E4M3 number; codes 1 to 7 are its multiples
# Where a group's peak is 6, the nearest scale is 1, and 0.9375, 1.125, 0.875 and 1.25 are tried after it. The comments
# give the summed squared errors in that order.
NVFP4_GROUPS = {
    # 1.75, against 1.27 + 0.39 + 0.10 + 0.06 + ..., and over 5 for the others, where nine sixes are 0.75 or 1 off.
    "ties go to even": ([6] * 9 + [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [6] * 9 + [0, 1, 1, 2, 2, 4, 4]),
    # 0.94, 0.14, 2.67, 1.5, 1. The peak is clipped to 6 * 0.9375.
    "one code down": ([6] + [3.75] * 15, [5.625] + [3.75] * 15),
    # 3.75, 8.58, 0.56, 9, 4.75. 6 / 1.125 = 5.33 rounds to 6.
    "one code up": ([6] + [4.5] * 15, [6.75] + [4.5] * 15),
    # 3.75, 1.08, 0.80, 0.56, 1.94.
    "two codes down": ([6] + [3.5] * 15, [5.25] + [3.5] * 15),
    # 15, 6, 4.31, 1.5, 1. 6 / 1.25 = 4.8 rounds to 4.
    "two codes up": ([6] + [5] * 15, [5] * 16),
    # 3.75, 0.375, 15.6, 1.5, 4.75. Three codes up, 1.375 would leave only 0.25.
    "no further code": ([6] + [5.5] * 15, [5.625] * 16),
    # 5.8125 / 6 is halfway from 0.9375 to 1, whose code is even. Both leave 0.1875, and the first stays.
    "a scale's tie goes up to even": ([5.8125], [6]),
    # 6.375 / 6 is halfway from 1 to 1.125. Both leave 0.375.
    "a scale's tie goes down to even": ([6.375], [6]),
    # The scale 3U is exact for the peak, and 4.4 / 3 rounds to 1.5. Any other leaves the peak 2U off or more.
    "a subnormal scale": ([18 * U, 4.4 * U], [18 * U, 4.5 * U]),
    # 2U / 6 rounds to the scale 0, which loses all. The codes below are skipped, and U is exact.
    "the scale zero is passed over": ([2 * U], [2 * U]),
    # Under U it is 0.25, a tie that goes to 0, so no scale does better than 0.
    "the scale zero stays": ([U / 4], [0]),
    # 448 is the last code, so only 416 and 384 are tried too; they clip the peak by 192 or more. 300 / 448 gives 0.5.
    "the largest scale": ([2688, 300], [2688, 224]),
}
# The scale is 2 ** (round(log2(peak)) - 2). So a peak is at most 4 * sqrt(2) = 5.66 scales, and is never clipped.
MXFP4_BLOCKS = {
    # log2(5.5) = 2.46, so the scale is 1.
    "the exponent rounds down": ([5.5, 0.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [6, 0.5, 0, 1, 1, 2, 2, 4, 4]),
    # log2(5.75) = 2.52, so the scale is 2: 2.875 gives 3, and 0.25 is a tie.
    "the exponent rounds up": ([5.75, 0.5], [6, 0]),
    # The scale is 2, and 3.5 is a tie. The OCP's floor(log2) would clip it to 6.
    "no clipping": ([7], [8]),
    # log2(0.04) = -4.64, so the scale is 1 / 128: 5.12 gives 6, and 1.28 gives 1.5.
    "a small scale": ([0.04, 0.01], [6 / 128, 1.5 / 128]),
    # The scale is 16, also in the second half.
    "32 values share a scale": ([64, *[0] * 30, 3], [64]),
}
# FP4 weights get the layout D4: a float32 scale of peak / 127 for 32 values, and `roundf`.
EIGHT_BIT_BLOCKS = {
    "ties go away from zero": ([127, 0.5, 1.5, 2.5, 0.49], [127, 1, 2, 3, 0]),
    "32 values share a scale": ([254, *[0] * 30, 3], [254, *[0] * 30, 4]),
    # A float16 scale would be 1, and give 127.
    "the scale is a float32": ([127 * (1 + 2**-12)], [127 * (1 + 2**-12)]),
}


def padded(values, size):
    return [*values, *[0] * (size - len(values))]


def assert_rounds(kind, given, expected, factors):
    """Each factor makes a token. One is 0, where the kernels take care not to divide by the peak."""
    tokens = torch.tensor([*factors, 0.0])[:, None]
    inputs = tokens * torch.tensor(given)
    before = inputs.clone()
    torch.testing.assert_close(rounded(inputs[None], kind)[0], tokens * torch.tensor(expected), rtol=1e-6, atol=0)
    assert torch.equal(inputs, before)


@pytest.mark.parametrize("case", NVFP4_GROUPS)
def test_nvfp4(case):
    """A first group with 6 * 448 makes a token's scale its factor. One scale for all tokens would lose the smallest."""
    given, expected = (padded([2688], 16) + padded(values, 48) for values in NVFP4_GROUPS[case])
    assert_rounds(NVFP4, given, expected, [1, -1, 2.0**-30, 2.0**10])


def test_a_tokens_scale_is_no_power_of_two():
    # It is 7 / 2688, so the first group's scale is 448 of those, 7 / 6. 2 / (7 / 6) = 1.71 gives 1.5.
    assert_rounds(NVFP4, padded([7, 2], 64), padded([7, 1.75], 64), [1, -3])


@pytest.mark.parametrize("case", MXFP4_BLOCKS)
def test_mxfp4(case):
    given, expected = (padded([4096], 32) + padded(values, 32) for values in MXFP4_BLOCKS[case])
    assert_rounds(MXFP4, given, expected, [1, -1, 2.0**-30])


@pytest.mark.parametrize("case", EIGHT_BIT_BLOCKS)
def test_8_bits(case):
    given, expected = (padded([127 * 64], 32) + padded(values, 32) for values in EIGHT_BIT_BLOCKS[case])
    assert_rounds(None, given, expected, [1, -1, 2.0**-30])
