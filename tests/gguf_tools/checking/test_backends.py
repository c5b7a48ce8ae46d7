"""What gguf-check says of back ends. tests/tools/test_drift.py holds their records to llama.cpp's source."""

import numpy as np
import pytest

from gguf_tools import check
from gguf_tools.codecs import encodable
from gguf_tools.container.types import BY_NAME
from gguf_tools.runtimes.backends import WEIGHT_TYPES
from hf2gguf import convert
from tests.support import ggufs
from tests.support.commands import conforming, invoke

pytestmark = pytest.mark.quick


def zeros(kind, *shape):
    return np.zeros((*shape[:-1], BY_NAME[kind].bytes_for(shape[-1])), np.uint8), kind


def test_every_type_that_is_written_is_recorded():
    assert {kind.name for kind in encodable()} <= WEIGHT_TYPES


def test_experts_count_as_they_are_used_and_a_tied_embedding_as_the_head(tmp_path):
    tensors = {
        "token_embd.weight": zeros("Q6_K", 4, 256),
        "blk.0.attn_q.weight": zeros("NVFP4", 2, 256),
        "blk.0.attn_k.weight": zeros("IQ4_XS", 4, 256),
        "blk.0.ffn_up_exps.weight": zeros("IQ4_XS", 8, 5, 256),
    }
    keys = {"llama.expert_used_count": 2}
    report = check(ggufs.write(tmp_path / "tied.gguf", tensors, keys=keys), mmq_prec="auto")
    shares = {fit.name: fit.cpu_share for fit in report.backends}
    # Of 4 + 2 + 4 + 10 rows. OpenCL has IQ4_XS, but not for experts.
    assert [shares[name] for name in ("CUDA", "Metal", "OpenCL", "Hexagon", "CANN")] == [0, 0.1, 0.6, 0.7, 1]
    assert report.a4_share == 2 / 16

    tensors |= {"token_embd.weight": zeros("NVFP4", 4, 256), "output.weight": zeros("TQ2_0", 4, 256)}
    report = check(ggufs.write(tmp_path / "untied.gguf", tensors, keys=keys), gpu="other")
    shares = {fit.name: fit.cpu_share for fit in report.backends}
    assert (shares["CUDA"], shares["Metal"], shares["Vulkan"], report.a4_share) == (0.2, 0.1, 0, 0)

    report = check(ggufs.write(tmp_path / "none.gguf", {"other": ggufs.random(4)}))
    assert (report.backends, report.a4_share) == ([], None)


def test_a_mixed_file_passes_and_is_described(mixed, out):
    convert(mixed, out)
    conforming(check(out).model_dump(mode="json"), "check")
    shown = " ".join(invoke("gguf-check", out, "--mmq-prec", "auto").stdout.split())
    assert "CUDA, HIP, MUSA: all matmuls" in shown and "SYCL: aborts on F8_E4M3" in shown
    assert "Metal, OpenCL, OpenVINO, CANN: 100% on the CPU (F8_E4M3, NVFP4)" in shown
    assert "of the layers' matmul work has 4-bit activations" in shown and shown.endswith("Passed.")
