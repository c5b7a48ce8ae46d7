"""Draw divergence against size, or against the share of work that is W4A4."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from gguf_tools.storage.outputs import write_bytes

from ..reports import ActivationStudy

_MARKERS = {"all W4A8": "s", "as tagged": "o", "suggested": "*", "all W4A4": "^"}


def draw(points: Mapping[str, tuple[int, float, float]], path: Path) -> None:
    """Save a plot of labelled points. Raises `Error` if it cannot be written.

    Each point is a file's bytes, its mean KL divergence, and the standard error of that.
    """
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Size (MB)", ylabel="Mean KL divergence", yscale="log")
    axes.grid(which="both", alpha=0.3)
    axes.margins(0.2)
    for label, (size, mean, error) in points.items():
        place = size / 1e6, max(mean, 1e-9)
        axes.errorbar(*place, yerr=error, fmt="o", capsize=3)
        axes.annotate(label, place, xytext=(6, 4), textcoords="offset points", fontsize=8, parse_math=False)
    _save(figure, path)


def draw_activations(studies: Mapping[str, ActivationStudy], path: Path) -> None:
    """Save a plot of each file's simulated points, and of the estimate between them. Raises `Error` as `draw` does."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Share of the matmul work that is W4A4", ylabel="Mean KL divergence from the source"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    files, markers = [], {}
    for number, (label, study) in enumerate(studies.items()):
        color = f"C{number}"
        files.append(Line2D([], [], color=color, label=label.replace("$", r"\$")))
        if study.tensors:
            axes.plot(*estimated_curve(study), color=color)
        for tags, share, kld in study.taggings():
            # The tagged point is a ring, since it often lies on another.
            style = {"markersize": 13, "markerfacecolor": "none"} if tags == "as tagged" else {"markersize": 8}
            axes.plot(share, kld, _MARKERS[tags], color=color, **style)
            markers[tags] = Line2D([], [], color="gray", linestyle="", marker=_MARKERS[tags], label=tags, **style)
    title = "Points are simulated, lines estimated"
    axes.legend(handles=[*files, *markers.values()], title=title, fontsize=8, title_fontsize=8, labelspacing=0.9)
    _save(figure, path)


def estimated_curve(study: ActivationStudy) -> tuple[np.ndarray, np.ndarray]:
    """The share and the divergence as weights become W4A4, the least harmed first, and the head last.

    The estimated harms only give its shape: it is stretched to meet the simulated divergences.
    """
    assert study.suggested_kld is not None
    ranked = sorted(study.tensors, key=lambda it: (not it.prec_a4, it.kld / it.share if it.share else np.inf))
    shares, harms = np.cumsum([(0, 0), *((it.share or 0, it.kld) for it in ranked)], axis=0).T
    anchors = harms[[0, sum(it.prec_a4 for it in ranked), -1]]
    return shares, np.asarray(np.interp(harms, anchors, [study.w4a8_kld, study.suggested_kld, study.w4a4_kld]))


def _save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.removeprefix(".").lower())
    write_bytes(path, image.getvalue())
