"""Options of the commands that read or run a checkpoint."""

from collections.abc import Callable

import click

from gguf_tools.cli.options import F, with_options


def remote_option(command: F) -> F:
    return click.option("--remote", is_flag=True, help="Stream a Hub model's weights instead of downloading them.")(
        command
    )


def source_options(command: F) -> F:
    return with_options(
        click.option("--revision", metavar="REV", help="The branch, tag or commit of a Hub model."),
        click.option(
            "--base", metavar="SOURCE", help="The model to merge a LoRA adapter into. Default: the one it names."
        ),
        remote_option,
    )(command)


def device_option(command: F) -> F:
    explanation = "Where the source model runs: auto, cpu, cuda[:N] (ROCm too), mps, xpu or directml."
    return click.option("--device", default="auto", metavar="DEVICE", help=explanation)(command)


def running_options(default_chunks: str) -> Callable[[F], F]:
    return with_options(
        click.option(
            "--chunks",
            type=click.IntRange(min=1),
            metavar="N",
            help=f"The most windows of text to run. Default: {default_chunks}.",
        ),
        click.option(
            "--context", type=click.IntRange(min=2), metavar="N", help="The tokens in a window. Default: 512."
        ),
        device_option,
    )
