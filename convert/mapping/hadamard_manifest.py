"""`hadamard_packing.json`, which lists the weights of a checkpoint that are stored with a rotation folded in."""

import re
from typing import Literal

from pydantic import Field, StrictBool, StrictInt

from gguf_tools.common.errors import Error, some
from gguf_tools.runtimes.hadamard import Rotation
from gguf_tools.storage.documents import Document, validated

from ..checkpoint.fields import Size
from ..checkpoint.folder import Folder
from ..checkpoint.names import canonical

MANIFEST = "hadamard_packing.json"


class _ListedTransform(Document):
    name: Literal["normalized-signed-sylvester-walsh-hadamard"]
    block_size: Size
    sign_mode: Literal["identity", "explicit"]


class _ListedTensor(Document):
    name: str
    axis: Literal[-1]
    role: Literal["fold-before-matmul", "inverse-after-lookup"] = "fold-before-matmul"


class HadamardManifest(Document):
    """The keys that say how the weights were folded."""

    schema_version: Literal[1, 2, 3]
    kind: Literal["hadamard-weight-fold"]
    status: Literal["requires-matching-runtime"]
    transform: _ListedTransform
    tensors: list[_ListedTensor] = Field(min_length=1)
    signs: dict[int, tuple[StrictInt, ...]] | None = None
    tied_output: StrictBool = False

    @property
    def rotation(self) -> Rotation:
        """What every listed weight was multiplied by."""
        signs = self.signs if self.transform.sign_mode == "explicit" else None
        return Rotation(self.transform.block_size, dict(sorted((signs or {}).items())))


def read_manifest(folder: Folder) -> HadamardManifest | None:
    """None if the checkpoint has none. Raises `Error` if it describes no folding that we know."""
    if not folder.has(MANIFEST):
        return None
    manifest = validated(HadamardManifest, folder.json(MANIFEST), MANIFEST)
    faults = list(manifest.rotation.faults())
    if manifest.transform.sign_mode == "explicit" and not manifest.signs:
        faults.append("sign_mode is explicit, and there are no signs")
    if manifest.tied_output != (manifest.schema_version == 3):
        faults.append("tied_output must be true in schema 3, and only there")
    if faults:
        raise Error(f"{MANIFEST}: {faults[0]}. Export the checkpoint again.")
    return manifest


def require_plain_towers(folder: Folder, towers: str) -> None:
    """Raise `Error` if a weight is folded whose canonical name begins with a match of `towers`."""
    manifest = read_manifest(folder)
    if manifest and (names := [it.name for it in manifest.tensors if re.match(towers, canonical(it.name))]):
        raise Error(
            f"{MANIFEST} lists {some(names, 3)}, and libmtmd does not run Hadamard-folded weights. "
            "Make the projector from the model as it was before folding."
        )
