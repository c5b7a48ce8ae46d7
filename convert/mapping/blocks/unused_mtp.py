"""MTP layers of the architectures that llama.cpp runs without them."""

from gguf_tools.common.diagnostics import note

from ..builder import Model


def leave_out_mtp(model: Model, pattern: str, declared: int | None) -> None:
    """Drop the tensors whose names begin with a match, and warn if there are any or the config has `declared` some."""
    if (model.root.leave_out(pattern) or declared) and not model.skips_mtp:
        model.warnings.append(
            note(
                "mtp-left-out",
                model.architecture,
                f"llama.cpp's {model.architecture} architecture runs no MTP layers, so none are written.",
            )
        )
