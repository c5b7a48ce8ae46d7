"""Keep the cache of a generating model from growing in memory with the number of layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gguf_tools.storage.scratch import Scratch

_TOKEN_AXIS = -2  # of keys and values


@dataclass
class _Slot:
    """The place of one tensor in the scratch file."""

    offset: int
    capacity: int  # bytes
    tokens: int = 0  # how many are stored, if later ones can be appended


class SpillingLayers(list[Any]):
    """Stands in for the `layers` of transformers' cache. Those that exceed a budget of bytes wait on disk, unchanged.

    It takes the layers of one sequence, and repeats each for all `rows` when the model first asks for it.
    """

    def __init__(self, layers: list[Any], rows: int, length: int, budget: int, scratch: Scratch, place: torch.device):
        super().__init__(layers)
        self._rows, self._length, self._budget, self._scratch, self._place = rows, length, budget, scratch, place
        self._in_use: set[int] = set()
        self._resident: dict[int, int] = {}  # the bytes of each layer that stays in memory
        self._slots: dict[int, dict[str, _Slot]] = {}  # of each layer that does not

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        layer, index = super().__getitem__(index), index % len(self)
        if index not in self._in_use:
            self._in_use.add(index)
            if index in self._slots:
                self._load(layer, self._slots[index])
            elif index not in self._resident:
                layer.reorder_cache(torch.zeros(self._rows, dtype=torch.long, device=self._place))
        return layer

    def put_away(self) -> None:
        """Call it between the model's layers, when nothing is being updated."""
        for index in sorted(self._in_use):
            layer = super().__getitem__(index)
            if index not in self._slots:
                self._resident[index] = sum(holder[key].nbytes for _, holder, key in _states_of(layer))
                if sum(self._resident.values()) <= self._budget:
                    continue
                del self._resident[index]
            self._store(layer, self._slots.setdefault(index, {}))
        self._in_use.clear()

    def _store(self, layer: Any, slots: dict[str, _Slot]) -> None:
        for name, holder, key in _states_of(layer):
            tensor = holder[key]
            has_every_token = name in ("keys", "values") and tensor.shape[_TOKEN_AXIS] == layer.get_seq_length()
            if has_every_token:
                self._append(tensor.movedim(_TOKEN_AXIS, 0), slots, name)
            else:
                slot = self._slot(slots, name, tensor.nbytes)
                slot.tokens = 0
                self._scratch.write(slot.offset, tensor.cpu().numpy())
            holder[key] = tensor.to("meta")  # the model may still ask for its shape

    def _append(self, by_token: torch.Tensor, slots: dict[str, _Slot], name: str) -> None:
        """Only new tokens are written, or each step would write the whole cache again."""
        token_bytes = by_token[0].nbytes
        slot = self._slot(slots, name, self._length * token_bytes)
        self._scratch.write(slot.offset + slot.tokens * token_bytes, by_token[slot.tokens :].cpu().numpy())
        slot.tokens = len(by_token)

    def _slot(self, slots: dict[str, _Slot], name: str, size: int) -> _Slot:
        if name not in slots or slots[name].capacity < size:
            capacity = 2 * size if name in slots else size  # one that has grown will grow again
            slots[name] = _Slot(self._scratch.reserve(capacity), capacity)
        return slots[name]

    def _load(self, layer: Any, slots: dict[str, _Slot]) -> None:
        for name, holder, key in _states_of(layer):
            slot, absent = slots[name], holder[key]
            stored = torch.from_numpy(np.array(self._scratch.read(slot.offset, absent.nbytes)))
            values = stored.to(self._place).view(absent.dtype)
            if slot.tokens:
                holder[key] = values.view(absent.movedim(_TOKEN_AXIS, 0).shape).movedim(0, _TOKEN_AXIS)
            else:
                holder[key] = values.view(absent.shape)


def _states_of(layer: Any) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """A name for each of the layer's tensors but its counters, and the dictionary and key that hold it."""
    attributes = vars(layer)
    for name, value in attributes.items():
        if _is_state(value):
            yield name, attributes, name
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", value, key) for key, each in value.items() if _is_state(each))


def _is_state(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 1 and value.numel() > 0
