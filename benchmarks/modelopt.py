"""The peer for NVFP4: a model as NVIDIA's ModelOpt exports it with its default settings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import inputs, texts
from benchmarks.measure import CACHE, WORK

# The default takes the weights' scales from their largest values. The text gives only each `input_scale`, which
# llama.cpp loads and does not compute with, so more of it would not improve the peer.
_TOKENS = 256


def default_export(model: str) -> Path:
    """The folder of `inputs.smol(model)` under ModelOpt's NVFP4_DEFAULT_CFG. It is kept for later runs."""
    if not (folder := WORK / f"modelopt-nvfp4-{model}").exists():
        if not (package := CACHE / "modelopt").exists():
            sys.exit("ModelOpt is not installed. Run the benchmarks with `make bench`.")
        source, unfinished = inputs.smol(model), folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        # In a child process, since importing ModelOpt patches torch and transformers.
        command = [sys.executable, "-m", __spec__.name, source, texts.broad_text(model), unfinished]
        done = subprocess.run(
            command, cwd=CACHE.parent, env=os.environ | {"PYTHONPATH": str(package)}, capture_output=True, text=True
        )
        if done.returncode:
            raise ChildProcessError(f"ModelOpt failed on {source}:\n{done.stderr[-2000:]}")
        unfinished.rename(folder)
    return folder


def _export(source: Path, text: Path, folder: Path) -> None:
    import modelopt.torch.quantization as mtq
    import torch
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(source)(text.read_text("utf-8")[: 16 * _TOKENS]).input_ids[:_TOKENS]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    model = mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.tensor([tokens]), logits_to_keep=1))
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=folder)


if __name__ == "__main__":
    _export(*map(Path, sys.argv[1:]))
