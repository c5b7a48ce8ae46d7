"""What numba was told for another project changes no kernel of ours, and stays in force for that project."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.quick

ENCODE = """
import sys, numpy
from gguf_tools.codecs import coding, encodable_type
print(coding.encode(encodable_type("q8_0"), numpy.linspace(-1, 2, 512, dtype="f4").reshape(1, -1)).tobytes().hex())
"""
HOST = "import numba; numba.config.DISABLE_JIT = 1; numba.config.BOUNDSCHECK = 1"
HOST_GOES_ON = "assert numba.njit(plain := lambda: 1) is plain and numba.config.BOUNDSCHECK == 1"
VARIABLES = {
    **{"NUMBA_DISABLE_JIT": "1", "NUMBA_OPT": "0", "NUMBA_BOUNDSCHECK": "1", "NUMBA_NUM_THREADS": "0"},
    **{"NUMBA_CPU_NAME": "no-such-cpu", "NUMBA_CPU_FEATURES": "-sse2", "NUMBA_DUMP_IR": "1"},
}


def compiled(folder, program=ENCODE, **variables):
    """What the program prints, and the sizes of the kernels that it leaves."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= variables | {"NUMBA_CACHE_DIR": "kernels"}
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True, text=True)
    assert not done.returncode and not done.stderr, done.stderr
    return done.stdout, sorted(path.stat().st_size for path in (folder / "kernels").iterdir())


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("usual"))


def test_variables(tmp_path, usual):
    assert compiled(tmp_path, **VARIABLES) == usual


def test_a_file_of_settings_even_a_broken_one(tmp_path, usual):
    (tmp_path / ".numba_config.yaml").write_text("disable_jit: [")
    assert compiled(tmp_path) == usual


def test_a_program_keeps_its_own_settings(tmp_path, usual):
    assert compiled(tmp_path, HOST + ENCODE + HOST_GOES_ON) == usual


def test_kernels_that_are_compiled_side_by_side_are_those_that_encoding_needs(tmp_path, usual):
    ahead = """
from gguf_tools.codecs import coding, encodable_type
coding.load_encoders([(encodable_type(name), False, False) for name in ("q1_0", "q8_0")], processes=2)
"""
    printed, sizes = compiled(tmp_path, ahead + ENCODE)
    assert printed == usual[0] and len(sizes) == 2


@pytest.mark.sweep
def test_a_kernel_that_is_made_for_its_grid(tmp_path):
    program = """
import numpy
from gguf_tools.codecs.encoders.iq3_xxs import ENCODER
from gguf_tools.codecs.kernels.grid_gptq import round_columns
values, ones = numpy.linspace(-9, 30, 128, dtype="f4").reshape(16, 8), numpy.ones((16, 1), "f4")
order, upper = numpy.arange(8), numpy.eye(8, dtype="f4")
print(round_columns(ENCODER.grid, values, order, upper, ones, 0 * ones, ones[:8, 0]).tolist())
"""
    (tmp_path / "usual").mkdir()
    assert compiled(tmp_path, program, NUMBA_DISABLE_JIT="1")[0] == compiled(tmp_path / "usual", program)[0]
