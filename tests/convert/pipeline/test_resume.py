"""However a run with --resume is stopped, the next one goes on from its work, and gives the same bytes."""

import errno
import hashlib
import logging
import os
import shutil
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from gguf_tools import Error, requantize
from gguf_tools.container.parts import read_model
from gguf_tools.storage import digests, ranges
from gguf_tools.storage.journal import read_entries
from gguf_tools.workers.threads import on_threads
from gguf_tools.writing.jobs import Job
from gguf_tools.writing.ledger import journaled
from hf2gguf import convert, publish
from hf2gguf.checkpoint.folder import LocalFolder
from hf2gguf.checkpoint.members import names_in
from tests.support.commands import CHECKPOINTS
from tests.support.killing import finished, killed

pytestmark = pytest.mark.quick

HF2GGUF = "hf2gguf.cli.convert"


@pytest.fixture(autouse=True)
def _small_jobs(monkeypatch):
    monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 64 << 10)
    monkeypatch.setattr("gguf_tools.writing.ledger._SECONDS_BETWEEN_RECORDS", 0)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    source = shutil.copytree(CHECKPOINTS / "modelopt-llama-mixed", tmp_path_factory.mktemp("whole") / "mixed")
    report = convert(source, source.parent / "model.gguf")
    return {"model.gguf": Path(report.output).read_bytes()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupted(share, function, *arguments, **options):
    def interrupt(done, total):
        if done >= share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        function(*arguments, progress=interrupt, **options)
    return stop.value


def share_reused(function, *arguments, **options):
    """Run to the end. Gives the share of the output that was there at the start."""
    shares = []
    function(*arguments, progress=lambda done, total: shares.append(done / total), **options)
    return shares[0]


def rewrite(path, change):
    """Other bytes, with the same size and time."""
    before, data = path.stat(), change(path.read_bytes())
    assert len(data) == before.st_size and data != path.read_bytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(path):
    at = path.stat().st_size // 8 * 2  # the low byte of a BF16 number
    rewrite(path, lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def calls_of(job_class, monkeypatch):
    calls, call = [], job_class.__call__
    monkeypatch.setattr(job_class, "__call__", lambda job: (calls.append(job), call(job))[1])
    return calls


def test_ctrl_c_again_and_again_with_several_types_in_parts(mixed, tmp_path):
    options = {"outtype": ["f16", "q8_0"], "split_max_tensors": 12}
    convert(mixed, tmp_path / "whole/{ftype}/m.gguf", **options)
    target = tmp_path / "out/{ftype}/m.gguf"
    for threads, share in enumerate((0, 0.3, 0.6, 1), 1):
        stop = interrupted(share, convert, mixed, target, resume=True, threads=threads, **options)
        assert "The work so far is kept in" in stop.__notes__[0]
        assert not any(data.startswith(b"GGUF") for data in contents(tmp_path / "out").values())
    assert share_reused(convert, mixed, target, resume=True, **options) == 1
    assert contents(tmp_path / "out") == contents(tmp_path / "whole") and not list(tmp_path.rglob(".gguf-*"))


def test_no_recorded_job_is_run_again(mixed, tmp_path, out, monkeypatch):
    source = convert(mixed, tmp_path / "in.gguf").output
    calls = calls_of(Job, monkeypatch)
    requantize(source, tmp_path / "whole.gguf", type="f16")
    total = sum(job.result_bytes for job in calls)
    interrupted(0.6, requantize, source, out, type="f16", resume=True)
    calls = calls_of(Job, monkeypatch)
    requantize(source, out, type="f16", resume=True)
    assert 0 < sum(job.result_bytes for job in calls) < 0.5 * total
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_global_scales_come_out_the_same(mixed, tmp_path, out):
    source = convert(mixed, tmp_path / "in.gguf", outtype="f16", requantize=True).output
    requantize(source, tmp_path / "whole.gguf", type="nvfp4")
    for share in (0.5, 0.7, 0.9):
        interrupted(share, requantize, source, out, type="nvfp4", resume=True)
    assert share_reused(requantize, source, out, type="nvfp4", resume=True) >= 0.9
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_a_power_cut_loses_only_what_was_not_flushed(mixed, out, expected, monkeypatch):
    """Each state is the worst that a disk could hold: the newest record, and only the data that was flushed."""
    flushed, states, fsync = {}, [], os.fsync

    def watched(descriptor):
        for path in out.parent.glob("*/*"):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                flushed[path] = path.read_bytes()
                holes = {each: bytes(each.stat().st_size) for each in path.parent.glob("*.partial")}
                states.extend([holes | flushed] if path.name == "written" else [])
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", watched)
        convert(mixed, out, resume=True, threads=1)
    shares = []
    for state in states[:: len(states) // 5]:
        shutil.rmtree(out.parent)
        for path, data in state.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data + b"1234abcd [99" * (path.name == "written"))
        shares.append(share_reused(convert, mixed, out, resume=True))
        assert contents(out.parent) == expected
    assert shares == sorted(set(shares)) and shares[-1] > 0.7


def test_nothing_is_recorded_after_a_flush_has_failed(mixed, out, monkeypatch):
    fsync, failures = os.fsync, [OSError(errno.EIO, "Input/output error")]

    def fail_once(descriptor):
        if failures and any(os.path.samestat(os.fstat(descriptor), it.stat()) for it in out.parent.glob("*/*.partial")):
            raise failures.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(Error, match="Cannot write"):
        convert(mixed, out, resume=True)
    assert len(read_entries(next(out.parent.glob("*/written")))) == 1


def test_a_failed_rename_keeps_all_the_work_and_nothing_that_loads(mixed, out, expected, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(Error, match="Cannot write"):
        patch.setattr(Path, "replace", refuse)
        convert(mixed, out, resume=True)
    assert not any(data.startswith(b"GGUF") for data in contents(out.parent).values())
    assert share_reused(convert, mixed, out, resume=True) == 1 and contents(out.parent) == expected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("weights", "the source has changed"),
        ("option", "the options have changed (--fp8-as-q8)"),
        ("type", "the options have changed (the types)"),
        ("file", "the options have changed"),
        ("build", "the converter was output version"),
        ("partial", "a partial file is missing or cut short"),
        ("record", "the record of the earlier run cannot be read"),
        ("zeroed", "a partial file does not hold what was written to it"),
        ("one bit", "a partial file does not hold what was written to it"),
        ("journal", "the record of the earlier run cannot be read"),
        ("first line", "the record of the earlier run cannot be read"),
        ("jobs", "the work is cut into other jobs"),
    ],
)
def test_it_starts_afresh_and_says_why(mixed, out, tmp_path, monkeypatch, caplog, change, reason):
    options = {"metadata": tmp_path / "metadata.json"}
    options["metadata"].write_text('{"general.author": "a"}')
    interrupted(0.9, convert, mixed, out, resume=True, **options)
    written, journal = next(out.parent.glob("*/*.partial")), next(out.parent.glob("*/written"))
    changes = {
        "weights": lambda: flip_a_bit(mixed / "model.safetensors"),
        "zeroed": lambda: written.write_bytes(bytes(written.stat().st_size)),
        "one bit": lambda: flip_a_bit(written),
        "journal": lambda: journal.write_bytes(bytes(journal.stat().st_size)),
        "first line": lambda: journal.write_bytes(journal.read_bytes().partition(b"\n")[2]),
        "option": lambda: options.update(fp8_as_q8=True),
        "type": lambda: options.update(outtype="f16"),
        "file": lambda: options["metadata"].write_text('{"general.author": "b"}'),
        "build": lambda: monkeypatch.setattr("gguf_tools.common.version.OUTPUT_VERSION", -1),
        "partial": lambda: os.truncate(written, 1000),
        "record": lambda: next(out.parent.glob("*/fingerprint")).write_bytes(bytes(100)),
        "jobs": lambda: monkeypatch.setattr("gguf_tools.tensors.sources.JOB_BYTES", 16 << 10),
    }
    changes[change]()
    monkeypatch.setattr(logging.getLogger("gguf_tools"), "handlers", [caplog.handler])
    assert share_reused(convert, mixed, out, resume=True, **options) < 0.2
    assert f"afresh: {reason}" in caplog.text
    convert(mixed, tmp_path / "whole" / out.name, **options)
    assert contents(out.parent) == contents(tmp_path / "whole")


def test_damaged_padding_is_noticed(mixed, tmp_path, out):
    source = convert(mixed, tmp_path / "in.gguf").output
    whole = Path(requantize(source, tmp_path / "whole.gguf", general_name="a").output)
    assert whole.read_bytes()[-1:] == b"\0" and read_model(whole).parts[0].header.tensors[-1].size % 32
    interrupted(1, requantize, source, out, general_name="a", resume=True)
    with next(out.parent.glob("*/*.partial")).open("r+b") as written:
        written.seek(-1, os.SEEK_END)
        written.write(b"x")
    requantize(source, out, general_name="a", resume=True)
    assert out.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("name", ["generation_config.json", "hf_quant_config.json", "chat_template.jinja"])
def test_every_file_that_was_read_counts(mixed, out, caplog, name):
    interrupted(0.6, convert, mixed, out, resume=True)
    rewrite(mixed / name, lambda data: data.replace(b" ", b"\t", 1))
    assert share_reused(convert, mixed, out, resume=True) < 0.2
    assert "the source has changed" in caplog.text and name in caplog.text


def test_a_gguf_source_goes_by_its_content(mixed, tmp_path, out):
    first = Path(convert(mixed, tmp_path / "in.gguf", outtype="f16", requantize=True, split_max_tensors=8).output)
    interrupted(0.9, requantize, first, out, type="f32", resume=True)
    flip_a_bit(first.with_name(first.name.replace("00001-of", "00002-of")))
    assert share_reused(requantize, first, out, type="f32", resume=True) < 0.2


@pytest.mark.parametrize("resume", [False, True])
def test_a_source_that_is_rewritten_midway_is_refused(mixed, out, resume):
    def rewrite_once(done, total):
        if not rewritten:
            rewritten.append(flip_a_bit(mixed / "model.safetensors"))

    rewritten = []
    with pytest.raises(Error, match="changed while it was being read"):
        convert(mixed, out, resume=resume, progress=rewrite_once)


def test_a_chmod_or_a_link_midway_does_no_harm(mixed, out, expected):
    def disturb(*_):
        (mixed / "model.safetensors").chmod(0o400)
        if not (link := mixed.parent / "link").exists():
            link.hardlink_to(mixed / "model.safetensors")

    convert(mixed, out, progress=disturb)
    assert contents(out.parent) == expected


def test_only_a_run_with_resume_takes_digests(mixed, out, monkeypatch):
    monkeypatch.setattr(digests, "_digest", None)
    monkeypatch.setattr("gguf_tools.writing.placed.zlib", None)
    convert(mixed, out)


def test_a_digest_is_remembered_only_while_its_file_stays(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"one")
    with digests.each_file_digested_once():
        assert digests.digests_of([file]) == {file: hashlib.sha256(b"one").hexdigest()}
        with monkeypatch.context() as patch:
            patch.setattr(digests, "hashlib", None)
            digests.digests_of([file])
        time.sleep(0.02)  # a tick of the file system's clock
        rewrite(file, lambda _: b"two")
        assert digests.digests_of([file]) == {file: hashlib.sha256(b"two").hexdigest()}


def test_the_files_that_a_conversion_could_read(tmp_path):
    read = ["config.json", "additional_chat_templates/a.jinja", "head/dense/model.safetensors", "shards/a.safetensors"]
    for name in (*read, "checkpoint-500/config.json", "m.gguf", ".hidden"):
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).touch()
    (tmp_path / "outside").touch()
    (tmp_path / "m/modules.json").write_text('[{"path": ""}, {"path": "head/dense"}, {"path": ".."}, 1]')
    (tmp_path / "m/model.safetensors.index.json").write_text('{"weight_map": {"a": "shards/a.safetensors"}}')
    assert names_in(LocalFolder(tmp_path / "m")) == sorted([*read, "modules.json", "model.safetensors.index.json"])


def test_a_lost_line_does_not_shift_the_results_of_a_pass(tmp_path):
    def results():
        return [result for _, result in journaled(on_threads(1), tmp_path)(partial(int, n) for n in range(5))]

    results()
    lines = (tmp_path / "pass-0").read_bytes().splitlines(keepends=True)
    (tmp_path / "pass-0").write_bytes(b"".join(lines[:1] + lines[2:]))
    assert results() == results() == [0, 1, 2, 3, 4]


def test_a_slip_loses_no_work(mixed, out, expected):
    interrupted(0.6, convert, mixed, out, resume=True)
    with pytest.raises(Error, match="matches no"):
        convert(mixed, out, resume=True, prec_a4={"misspelt": True})
    convert(mixed, out, resume=True, dry_run=True, outtype="f32")
    interrupted(0.1, convert, mixed, out)
    (mixed / "model.safetensors").touch()
    (mixed / "log.txt").write_text("not part of the model")
    assert share_reused(convert, mixed, out, resume=True) >= 0.6 and contents(out.parent) == expected


def test_a_plain_run_clears_the_saved_work_once_it_is_done(mixed, out):
    interrupted(0.6, convert, mixed, out, resume=True)
    assert share_reused(convert, mixed, out) < 0.2 and list(out.parent.iterdir()) == [out]


def test_free_space_counts_what_is_written(mixed, out, expected, monkeypatch):
    def leave_free(share):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=share * len(expected[out.name])))

    interrupted(0.6, convert, mixed, out, resume=True, threads=1)
    leave_free(0.01)
    with pytest.raises(Error, match="Too little disk space"):
        convert(mixed, out, resume=True)
    leave_free(0.5)
    with pytest.raises(Error, match=r"Too little disk space.*add --resume"):
        convert(mixed, out)
    assert share_reused(convert, mixed, out, resume=True) >= 0.6


def test_two_runs_do_not_share_a_file(mixed, out, expected):
    refusals = []

    def start_others(done, total):
        if done > total / 2 and not refusals:
            with pytest.raises(Error, match="Another run is writing") as refusal:
                convert(mixed, out, resume=True, outtype="f32")
            refusals.append(refusal)
            convert(mixed, out, outtype="f32")

    convert(mixed, out, resume=True, progress=start_others)
    assert refusals and contents(out.parent) == expected


def test_no_thread_writes_once_a_run_has_stopped(mixed, out, monkeypatch):
    call, writes, stopped, late = Job.__call__, [], threading.Event(), []

    def held_up(job):
        calls.append(job)
        if len(calls) > 3:
            late.append(threading.current_thread())
            stopped.wait(60)
        return call(job)

    def interrupt_while_held(*_):
        if calls:
            while not late:
                stopped.wait(0.01)
            raise KeyboardInterrupt

    calls = []
    monkeypatch.setattr(Job, "__call__", held_up)
    with pytest.raises(KeyboardInterrupt):
        convert(mixed, out, resume=True, threads=1, progress=interrupt_while_held)
    monkeypatch.setattr(ranges, "write_all", lambda *write: writes.append(write))
    stopped.set()
    late[0].join()
    assert not writes


def test_publishing_always_resumes(mixed, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('schema_version = 1\n[[model]]\nsource = "mixed"\nname = "m"\ntypes = ["f16"]\n')
    assert publish(recipe, tmp_path / "whole", upload=False).passed
    interrupted(0.6, publish, recipe, tmp_path / "out", upload=False)
    assert share_reused(publish, recipe, tmp_path / "out", upload=False) >= 0.6
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize("shares", [[0.5], pytest.param([0, 0.3, 0.6, 0.9, 1], marks=pytest.mark.sweep)])
def test_kills(mixed, out, expected, shares):
    out.parent.mkdir()
    out.write_bytes(b"earlier")
    for share in shares:
        killed(share, HF2GGUF, mixed, out, "--resume")
        assert out.read_bytes() == b"earlier"
        assert not any(data.startswith(b"GGUF") for data in contents(out.parent).values())
    assert share_reused(convert, mixed, out, resume=True) >= shares[-1] and contents(out.parent) == expected


@pytest.mark.sweep
def test_kills_and_an_outage_while_streaming(mixed, hub, out, tmp_path):
    hub.add("org/tiny", mixed)
    arguments, weights = (HF2GGUF, "org/tiny", out, "--remote", "--resume"), "GET .*safetensors"
    finished(HF2GGUF, "org/tiny", tmp_path / "whole" / out.name, "--remote", env=hub.env)
    for share in (0.1, 0.3):
        killed(share, *arguments, env=hub.env)
    recorded = len(read_entries(journal := next(out.parent.glob("*/written"))))

    def go_down_once_more_is_written():
        if journal.read_bytes().count(b"\n") > recorded:
            hub.fail(weights, 503)

    hub.before[weights] = go_down_once_more_is_written
    with pytest.raises(AssertionError, match="The work so far is kept in"):
        finished(*arguments, "--threads", 1, env=hub.env | {"HF2GGUF_RETRY_SECONDS": "0"})
    hub.before.clear()
    hub.faults.clear()
    killed(0.8, *arguments, env=hub.env)
    assert finished(*arguments, env=hub.env) >= 0.8 and contents(out.parent) == contents(tmp_path / "whole")

    killed(0.5, *arguments, env=hub.env)
    assert finished(HF2GGUF, "org/tiny", out, "--resume", env=hub.env) >= 0.5  # from a download
    assert contents(out.parent) == contents(tmp_path / "whole")

    killed(0.5, *arguments, env=hub.env)
    hub.repos["org/tiny"]["notes.txt"] = b"another commit"
    with pytest.raises(AssertionError, match=r"afresh: the source has changed \(org/tiny\)"):
        finished(*arguments, env=hub.env)
