"""The flags of llama-imatrix that gguf-calibrate has no need of, so that scripts which give them still run."""

import click

from gguf_tools.cli.options import Command

HELP = "It also takes llama-imatrix's flags for batches, offloading, memory, logging and saving, and needs none."

# Each line has the spellings of one flag.
_SWITCHES = """
    --ppl
    --no-ppl
    --parse-special
    --mmap
    --no-mmap
    --mlock
    --no-warmup
    -nr --no-repack
    --no-escape
    -nkvo --no-kv-offload
    -cmoe --cpu-moe
    -v --log-verbose
    --log-disable
"""
_WITH_A_VALUE = """
    -b --batch-size
    -ub --ubatch-size
    -tb --threads-batch
    -ofreq --output-frequency
    --save-frequency
    -s --seed
    -lv --verbosity
    -ts --tensor-split
    -sm --split-mode
    -mg --main-gpu
    -ot --override-tensor
    -ncmoe --n-cpu-moe
    -ctk --cache-type-k
    -ctv --cache-type-v
    -fit --fit
    --numa
    -dev
"""
_NO_MTP = "transformers has no MTP layers, so they get no entry. Leave it out."
_NO_STATISTICS = "there are no statistics of a matrix. `gguf-check --list-tensors` lists its entries."


def _refusal(reason: str) -> dict[str, object]:
    def refuse(_context: click.Context, flag: click.Parameter, given: object) -> None:
        if given:
            raise click.UsageError(f"{flag.opts[-1]} is not supported: {reason}")

    return {"callback": refuse}


def llama_imatrix_flags(command: Command) -> Command:
    """The command gets only `gpu_layers`, since 0 of them means the CPU."""

    def unused(spellings: str, **settings: object) -> None:
        click.option(*spellings.split(), hidden=True, expose_value=False, **settings)(command)  # type: ignore[arg-type]

    for line in _SWITCHES.strip().splitlines():
        unused(line, is_flag=True)
    for line in _WITH_A_VALUE.strip().splitlines():
        unused(line)
    unused("-fa --flash-attn", is_flag=False, flag_value="on")  # older builds take it with no value
    unused("--nextn", is_flag=True, **_refusal(_NO_MTP))
    unused("-md --model-draft", **_refusal(_NO_MTP))
    unused("--show-statistics", is_flag=True, **_refusal(_NO_STATISTICS))
    return click.option("-ngl", "--gpu-layers", "--n-gpu-layers", "gpu_layers", hidden=True)(command)
