"""Put the card's companions in their places. Their names are common ones, so the publisher may have their own."""

import hashlib
from collections.abc import Mapping

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.storage.targets import explained

from .ownership import Destination
from .record import ReleaseRecord
from .repository import Repository


def place_small_files(
    wanted: Mapping[str, bytes], record: ReleaseRecord, repository: Repository | None, warnings: list[Diagnostic]
) -> dict[str, bytes]:
    """Write them into the folder, remove our earlier ones from it, and give those that the release is to have.

    A publisher's own file stays where it is. It never becomes ours, even with the same bytes, or we might remove it.
    """
    folder = record.folder

    def but_for_their_own(files: Mapping[str, bytes], place: Destination, remark: str = "") -> dict[str, bytes]:
        theirs = list(filter(place.is_foreign, files))
        for name in theirs:
            if not place.has_content(name, files[name]):
                text = f"{name} in {place.label} is your own, and stays{remark}. Delete it to get gguf-publish's there."
                warnings.append(note("own-file-kept", name, text))
        return {name: content for name, content in files.items() if name not in theirs}

    released = but_for_their_own(wanted, repository or folder)
    here = but_for_their_own(released, folder, ", but is not uploaded")
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in here.items()}
    record.claim(digests)
    with folder.staged(), explained(folder.path):
        folder.staging.mkdir(exist_ok=True)
        for name, content in here.items():
            (folder.staging / name).write_bytes(content)
            folder.install({name: folder.staging / name}, digests)
    folder.remove(sorted({name for name, _ in folder.written if name not in here and not name.endswith(".gguf")}))
    return released
