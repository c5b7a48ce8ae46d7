"""Shared fixtures. The quick tests run without torch and transformers, so nothing here imports them at the top."""

import gc
import logging
import os
import shutil
import subprocess
import sys
from collections import Counter

import hypothesis
import pytest

import hf2gguf
from tests.support.commands import CHECKPOINTS, LLAMA_CPP, ROOT
from tests.support.hub import Hub

# Each core has a test worker. An idle thread of torch's or llama.cpp's would spin on the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Quiet the libraries that the chosen tests have imported, and spare the garbage collector their objects."""
    if transformers := sys.modules.get("transformers"):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    gc.freeze()


def pytest_runtest_setup():
    """Keep torch to one core. A test that calibrates gives it all of them, which would last."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def pytest_terminal_summary(terminalreporter):
    """Add up what test_mutations.py counted."""
    counts = Counter()
    for report in [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]:
        counts.update(dict(report.user_properties).get("mutants", {}))
    if counts:
        share = counts["caught"] / (counts["caught"] + counts["missed"])
        terminalreporter.write_line(
            f"Mutants: {counts['caught']} caught, {counts['missed']} missed ({share:.1%} caught); "
            f"{counts['harmless']} more passed and change no logit. {counts['right']} right files passed."
        )


@pytest.fixture
def without_extras(monkeypatch):
    """This process acts as if torch, transformers and llama-cpp-python were not installed."""
    for name in ("torch", "transformers", "llama_cpp"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture(autouse=True)
def _quick_tests_see_a_plain_install(request):
    """So that a quick test that needs an extra also fails on a machine that has it."""
    if request.node.get_closest_marker("quick"):
        request.getfixturevalue("without_extras")


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """A BF16 Llama whose rows divide by 256. Do not change it."""
    import torch

    from tests.support import tiny

    folder = tmp_path_factory.mktemp("clean") / "tiny"
    return tiny.build(folder, dtype=torch.bfloat16, hidden_size=256, intermediate_size=512)


@pytest.fixture(scope="session")
def clean_gguf(clean):
    hf2gguf.convert(clean, clean.parent / "tiny.gguf")
    return clean.parent / "tiny.gguf"


@pytest.fixture(scope="session")
def convert_hf_to_gguf():
    """llama.cpp's converter, which writes a folder's upstream.gguf. One process serves all: it is slow to start."""
    command = [sys.executable, ROOT / "tests/support/upstream_converter.py", LLAMA_CPP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def converted(folder, *flags):
            print(folder, *flags, sep="\t", file=process.stdin, flush=True)
            assert process.stdout.readline().strip() == "converted"
            return folder / "upstream.gguf"

        yield converted


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "tiny")


@pytest.fixture
def mixed(tmp_path):
    """ModelOpt's own export of a Llama with FP8, NVFP4 and W4A16_NVFP4 layers."""
    return shutil.copytree(CHECKPOINTS / "modelopt-llama-mixed", tmp_path / "mixed")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


@pytest.fixture
def unresized(monkeypatch):
    """Runtimes are shown an image of a tiny tower's own size, since b9222 resizes with another filter."""
    monkeypatch.setattr("hf2gguf.verifying.behaviour.image._PATCHES", (4, 4))


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub-home") as server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _plain_loggers():
    """A command that runs in this process sets our loggers up for the terminal, which would hide them from caplog."""
    yield
    for logger in map(logging.getLogger, ("gguf_tools", "hf2gguf")):
        logger.setLevel(logging.NOTSET)
        logger.handlers.clear()
        logger.propagate = True
