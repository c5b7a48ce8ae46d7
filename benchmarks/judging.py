"""Quality as llama.cpp's own tools measure it. Calibration text is technical, and the judged text is legal."""

import re
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

from . import inputs
from .measure import THREADS, WORK, peer_tool


def technical_text() -> Path:
    """The language reference that comes with Python."""
    (path := WORK / "technical.txt").write_text("\n".join(topics.values()))
    return path


def legal_text() -> Path:
    names = ("MPL-2.0", "GFDL-1.3", "Artistic", "LGPL-2.1")
    (path := WORK / "legal.txt").write_text(
        "\n".join(Path("/usr/share/common-licenses", name).read_text() for name in names)
    )
    return path


def _run(tool: str, model: Path, text: Path, chunks: int, *options: object) -> str:
    command = [peer_tool(tool), "-m", model, "-f", text, "-c", 512, "--chunks", chunks, "-t", THREADS, *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def importance_matrix(size: str, chunks: int) -> tuple[Path, float]:
    """The file, and the seconds that llama-imatrix took."""
    path, started = WORK / f"imatrix-{size}-{chunks}.gguf", time.perf_counter()
    _run("llama-imatrix", inputs.smol_bf16(size), technical_text(), chunks, "--no-ppl", "-o", path)
    return path, time.perf_counter() - started


def any_importance_matrix() -> Path:
    """One for the 1.7B, for work whose time does not depend on how good it is."""
    path = WORK / "imatrix-1.7B-2.gguf"
    return path if path.exists() else importance_matrix("1.7B", chunks=2)[0]


def divergence(size: str, model: Path, chunks: int) -> tuple[float, float]:
    """The mean KL divergence from the BF16 file, and its standard error."""
    base = ("--kl-divergence-base", WORK / f"logits-{size}-{chunks}.bin")
    if not base[1].exists():
        _run("llama-perplexity", inputs.smol_bf16(size), legal_text(), chunks, *base)
    printed = _run("llama-perplexity", model, legal_text(), chunks, *base, "--kl-divergence")
    mean, noise = re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", printed)[0]
    return float(mean), float(noise)
