"""Hyper-connections: several residual streams, which each block reads and writes with weights that it computes."""

from ...checkpoint.fields import Positive, Size
from ..builder import Model, Scope
from ..config import Decoder


class HyperConnected(Decoder):
    """The number of streams, and the epsilon that keeps their weights above zero."""

    hc_mult: Size = 4
    hc_eps: Positive = 1e-6


def set_keys(model: Model, config: HyperConnected) -> None:
    """Write the keys that every kind of hyper-connection has."""
    model.set({"hyper_connection.count": config.hc_mult, "hyper_connection.epsilon": config.hc_eps})


def add_mixer(scope: Scope, name: str, stored: str, config: HyperConnected, outputs: int, scales: int) -> None:
    """Map the matrix, offsets and scales that give `outputs` weights. Each is `name` or `stored` and a suffix.

    They stay F32, as they are published: they are small, and every layer's output passes through them.
    """
    scope.put(f"{name}_fn.weight", scope.read(f"{stored}_fn", outputs, config.hc_mult * config.hidden_size))
    scope.put(f"{name}_base.weight", scope.read(f"{stored}_base", outputs))
    scope.put(f"{name}_scale.weight", scope.read(f"{stored}_scale", scales))
