"""The `prism.hadamard.*` keys. A folded weight is stored as W·D·H, and llama.cpp rotates its input to match.

D flips the signs of some columns, and H is a normalized Hadamard matrix for each block of columns.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from ..common.errors import Error, some
from ..container.values import Kind, Metadata, array, natural
from ..tensors.names import OUTPUT, TOKEN_EMBEDDING
from .architectures import architecture_name, architecture_of, hyperparameter
from .mtp import is_mtp_head, is_skipped_by_default

KEY_PREFIX = "prism.hadamard."
DELTA_NET_OUTPUT = ".ssm_out.weight"
_FIXED_KEYS = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_FOLDABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)


@dataclass(frozen=True)
class Rotation:
    """D·H. All the weights of one width share their signs."""

    block_size: int
    signs: Mapping[int, tuple[int, ...]]  # by the length of a row; empty if no sign is flipped

    def fits(self, width: int) -> bool:
        """Whether it can rotate rows of this length."""
        return width % self.block_size == 0 and (not self.signs or width in self.signs)

    def faults(self) -> Iterator[str]:
        """What makes it no rotation."""
        if self.block_size < 1 or self.block_size.bit_count() != 1:
            yield f"the block size {self.block_size} is no power of two"
            return
        for width, signs in self.signs.items():
            if width < 1 or width % self.block_size or len(signs) != width or not set(signs) <= {-1, 1}:
                yield f"the signs for rows of {width} are not that many values of 1 and -1, in whole blocks"


@dataclass(frozen=True)
class Folding:
    """Which tensors of a file are folded, and with what."""

    rotation: Rotation
    weights: tuple[str, ...]  # those whose input is rotated
    has_latent_embedding: bool = False  # its rows are rotated, and are turned back when they are looked up
    has_tied_head: bool = False  # that embedding is the head too
    has_grouped_values: bool = False  # `ssm_out` takes the value heads of a delta net in the checkpoint's order

    @property
    def tensors(self) -> tuple[str, ...]:
        """The weights, and the embedding if it is rotated too."""
        return (*self.weights, TOKEN_EMBEDDING) if self.has_latent_embedding else self.weights

    def keys(self) -> Metadata:
        """The keys that say so."""
        signs = self.rotation.signs
        plain: dict[str, int | str] = {
            "version": 2 if self.has_tied_head else 1,
            "block_size": self.rotation.block_size,
            **_FIXED_KEYS,
            "sign_mode": "explicit" if signs else "identity",
        }
        keys = {key: natural(value) for key, value in plain.items()}
        keys["weight_names"] = array(Kind.STRING, self.weights)
        if signs:
            keys["sign_widths"] = array(Kind.INT32, list(signs))
            keys["sign_values"] = array(Kind.INT32, list(chain.from_iterable(signs.values())))
        if self.has_latent_embedding:
            keys["inverse_weight_names"] = array(Kind.STRING, [TOKEN_EMBEDDING])
        flags = {"tied_output": self.has_tied_head, "gdn_v_grouped": self.has_grouped_values}
        keys |= {key: natural(True) for key, is_set in flags.items() if is_set}
        return {KEY_PREFIX + key: value for key, value in keys.items()}


def is_foldable(name: str) -> bool:
    """Whether llama.cpp can rotate the input of this weight, in an architecture that `takes_hadamard`."""
    return bool(_FOLDABLE.fullmatch(name))


def is_folded(metadata: Metadata) -> bool:
    """Whether a file has any of the keys."""
    return any(key.startswith(KEY_PREFIX) for key in metadata)


def read_folding(metadata: Metadata) -> Folding | None:
    """What a file's keys say; None if it has none. Raises `Error` if llama.cpp would refuse or ignore them."""
    if not is_folded(metadata):
        return None
    version, is_tied = _value(metadata, "version", Kind.UINT32), _value(metadata, "tied_output", Kind.BOOL, False)
    if version != (2 if is_tied else 1):
        raise _malformed(f"version is {version}, and must be 2 with tied_output and 1 without")
    for key, wanted in _FIXED_KEYS.items():
        if _value(metadata, key, Kind.STRING) != wanted:
            raise _malformed(f"{key} is not '{wanted}'")
    rotation = Rotation(_value(metadata, "block_size", Kind.UINT32), _signs(metadata))
    if fault := next(rotation.faults(), None):
        raise _malformed(fault)
    weights = _items(metadata, "weight_names", Kind.STRING)
    if len(set(weights)) < len(weights):
        raise _malformed("weight_names has a name twice")
    tables = _items(metadata, "inverse_weight_names", Kind.STRING)
    if tables not in ([], [TOKEN_EMBEDDING]):
        raise _malformed(f"inverse_weight_names may hold only {TOKEN_EMBEDDING}")
    return Folding(rotation, tuple(weights), bool(tables), is_tied, _value(metadata, "gdn_v_grouped", Kind.BOOL, False))


def _signs(metadata: Metadata) -> dict[int, tuple[int, ...]]:
    mode = _value(metadata, "sign_mode", Kind.STRING)
    if mode == "identity":
        return {}
    if mode != "explicit":
        raise _malformed("sign_mode is neither 'identity' nor 'explicit'")
    widths, values = (_items(metadata, key, Kind.INT32, Kind.UINT32) for key in ("sign_widths", "sign_values"))
    if min(widths, default=0) < 1 or len(set(widths)) < len(widths) or sum(widths) != len(values):
        raise _malformed("sign_widths does not give the lengths of the vectors in sign_values")
    remaining = iter(values)
    return {width: tuple(islice(remaining, width)) for width in widths}


def _value(metadata: Metadata, key: str, kind: Kind, default: object = None) -> Any:
    value = metadata.get(KEY_PREFIX + key)
    if value is None and default is not None:
        return default
    if value is None or value.kind != kind:
        raise _malformed(f"{key} is missing, or is no {kind.name}")
    return value.decode()


def _items(metadata: Metadata, key: str, *kinds: Kind) -> list[Any]:
    value = metadata.get(KEY_PREFIX + key)
    if value is not None and not any(map(value.is_array_of, kinds)):
        raise _malformed(f"{key} is no array of {kinds[0].name}")
    return [] if value is None else list(value.decode())


def _malformed(fault: str) -> Error:
    return Error(f"The {KEY_PREFIX}* keys are malformed: {fault}. Convert the model again.")


def with_folded_renamed(metadata: Metadata, new_names: Mapping[str, str]) -> Metadata:
    """The keys once the tensors have these names. One that is not listed is gone, and several may become one."""
    folding = read_folding(metadata)
    if folding is None:
        return metadata
    weights = dict.fromkeys(new_names[name] for name in folding.weights if name in new_names)
    folding = replace(folding, weights=tuple(weights))
    if not folding.tensors:
        return without_folding(metadata)
    return metadata | folding.keys()


def without_folding(metadata: Metadata) -> Metadata:
    """The other keys. With these, llama.cpp may refuse even a file that holds only a vocabulary."""
    return {key: value for key, value in metadata.items() if not key.startswith(KEY_PREFIX)}


def folding_faults(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Why llama.cpp would not run a file with these keys and tensors as it is folded."""
    try:
        folding = read_folding(metadata)
    except Error as error:
        return [str(error)]
    if folding is None or not shapes:
        return []
    faults = misfits(folding, metadata, shapes)
    if skipped := [name for name in folding.weights if is_skipped_by_default(metadata, name, shapes)]:
        faults.append(
            f"llama.cpp skips MTP layers by default, and then misses the Hadamard-folded {some(skipped, 3)}. "
            "Convert the model with --no-mtp, and its MTP head with --mtp."
        )
    return faults


def misfits(folding: Folding, metadata: Metadata, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Why llama.cpp cannot rotate these tensors of a model with these keys."""
    architecture = architecture_of(metadata)
    if not architecture.takes_hadamard:
        return [f"llama.cpp's {architecture_name(metadata)} architecture does not run Hadamard-folded weights."]
    block_size, signs = folding.rotation.block_size, folding.rotation.signs
    widths = {name: shapes[name][-1] for name in folding.tensors if shapes.get(name)}
    names_by_fault = {
        "llama.cpp does not rotate the input of {}": [it for it in folding.weights if not is_foldable(it)],
        "the file lacks {}": [name for name in folding.tensors if name not in widths],
        f"blocks of {block_size} do not divide the rows of {{}}": [it for it in widths if widths[it] % block_size],
        "there are no signs for the rows of {}": [name for name in widths if signs and widths[name] not in signs],
    }
    faults = [fault.format(some(names, 3)) for fault, names in names_by_fault.items() if names]
    if not folding.weights:
        faults.append("llama.cpp needs at least one folded matmul weight")
    if folding.has_tied_head != (folding.has_latent_embedding and OUTPUT not in shapes):
        faults.append("tied_output must be set if, and only if, a rotated embedding is the head too")
    if folding.has_latent_embedding and is_mtp_head(metadata, shapes) and not architecture.takes_rotated_mtp_embedding:
        faults.append("llama.cpp's MTP head of this architecture does not turn a rotated embedding back")
    value_widths = [width for name, width in widths.items() if name.endswith(DELTA_NET_OUTPUT)]
    if folding.has_grouped_values and not all(_has_whole_heads(metadata, width) for width in value_widths):
        faults.append("gdn_v_grouped does not fit the heads of the delta net")
    return [f"The Hadamard folding cannot be run: {fault}." for fault in faults]


def delta_net_heads(metadata: Metadata) -> tuple[Any, Any]:
    """The numbers of key heads and of value heads, as the file states them."""
    return hyperparameter(metadata, "ssm.group_count"), hyperparameter(metadata, "ssm.time_step_rank")


def _has_whole_heads(metadata: Metadata, width: int) -> bool:
    keys, values = heads = delta_net_heads(metadata)
    return all(type(count) is int and count > 0 for count in heads) and values % keys == 0 and width % values == 0
