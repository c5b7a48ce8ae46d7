"""A journal that is torn, and a file whose pages several machines write."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gguf_tools.storage.journal import append_entry, read_entries
from gguf_tools.storage.ranges import PageWriter, Piece

pytestmark = pytest.mark.quick


@given(st.integers(0, 60))
def test_a_torn_journal_gives_its_whole_entries_and_can_grow(tmp_path_factory, length):
    journal, entries = tmp_path_factory.mktemp("journal") / "journal", [[1, 20], [2, 300], [3, 4000]]
    for entry in entries:
        append_entry(journal, entry)
    whole = journal.read_bytes()[:length].count(b"\n")
    os.truncate(journal, length)
    assert read_entries(journal) == entries[:whole]
    append_entry(journal, "more")
    assert read_entries(journal) == [*entries[:whole], "more"]


@given(st.integers(0, 20), st.lists(st.integers(0, 40), max_size=6), st.booleans())
def test_a_machine_writes_only_pages_that_are_all_its_own(tmp_path_factory, start, sizes, is_shared):
    path, page, end = tmp_path_factory.mktemp("pages") / "file", 8, start + sum(sizes)
    wanted = bytes(start) + bytes(range(1, sum(sizes) + 1)) + bytes(300 - end)
    if is_shared:
        path.write_bytes(bytes(300))
    with PageWriter(page) as writer:
        for number, size in enumerate(sizes):
            offset = start + sum(sizes[:number])
            writer.write(Piece(path, offset, wanted[offset : offset + size]))
    assert path.exists() == is_shared
    file = bytearray(path.read_bytes() if is_shared else 300)
    own = range(-(-start // page) * page, end // page * page) if is_shared else []
    assert [at for at, byte in enumerate(file) if byte] == list(own)
    for _, offset, data in writer.unwritten():
        assert not any(file[offset : offset + len(data)])
        file[offset : offset + len(data)] = data
    assert file == wanted
