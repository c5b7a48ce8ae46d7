"""A ladder that is larger than the disk goes up in rounds, and appears in one commit or not at all."""

import json
import shutil
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf2gguf import publish
from hf2gguf.checkpoint.hub import retries
from hf2gguf.publishing import building
from hf2gguf.publishing.rounds import Footprint, in_rounds, peak_of
from tests.support.commands import OLLAMA
from tests.support.hub import TOKEN
from tests.support.releases import recipe_in
from tests.support.small_disk import SmallDisk

quick = pytest.mark.quick
REPO = "user/T-GGUF"
PLAIN = 'verify = "none"\nrequantize = true\n'
LADDER = PLAIN + 'types = ["q4_0", "f16", "q8_0", "q5_0"]\n'
MB = 10**6
ROOM = 3_300_000  # for F16 (2.9 MB) alone, or for two of the others (1.5, 1.0 and 0.8 MB)


@pytest.fixture
def served(hub, monkeypatch, request):
    if getattr(request, "param", "lfs") == "xet":
        hub.use_xet()
    hub.serve_this_process(monkeypatch)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv(retries.PATIENCE_VARIABLE, "0")
    return hub


@pytest.fixture
def disk(served, mixed, tmp_path, monkeypatch):
    """It has the source, the output, the temporary folder, and the caches of the Hub's client and of Xet."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    small = SmallDisk(tmp_path, 0, monkeypatch)
    small.leave(ROOM)
    return small


@pytest.fixture
def release(tmp_path):
    def go(keys=LADDER, source="mixed", **options):
        return publish(recipe_in(tmp_path, keys, source, 3), tmp_path / "dist", threads=1, **options).models[0]

    return go


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist/T-GGUF"


def ggufs_in(folder):
    return sorted(path.name for path in folder.glob("*.gguf"))


def assert_as_in_one_pass(hub, disk, dist, release, keys=LADDER, **options):
    """The folder that a roomy disk gets, with every file left in it, is what the Hub has."""
    uploaded = hub.repos.pop(REPO)
    shutil.rmtree(dist)
    disk.leave(1000 * MB)
    model = release(keys, **options)
    assert (model.error, model.rounds, model.removed_from_folder) == (None, 1, [])
    assert {path.name: path.read_bytes() for path in dist.iterdir()} == uploaded


@quick
@pytest.mark.parametrize("served", ["lfs", "xet"], indirect=True)
def test_it_is_built_and_later_edited_within_the_disk(served, disk, dist, release):
    assert release(dry_run=True).rounds == 3 and not dist.exists()
    model = release()
    assert (model.error, model.rounds, served.commits, ggufs_in(dist)) == (None, 3, [REPO], [])
    assert disk.peak <= disk.size and sum(build.size_bytes for build in model.builds) > 1.5 * ROOM
    assert {build.found for build in release().builds} == {"published"} and len(served.commits) == 1

    disk.leave(2 * ROOM)  # an edit downloads a file, and writes it anew
    edited = LADDER + 'general_description = "Better"'
    model = release(edited)
    assert model.rounds > 1 and all(build.edited for build in model.builds) and len(served.commits) == 2
    assert disk.peak <= disk.size
    if served.xet:
        assert served.count("POST /v1/xorbs") and served.count("GET /xorbs") and not served.count("PUT|batch")
        assert served.xet.tokens == {"xet-read", "xet-write"}  # and never the Hub's own
    assert_as_in_one_pass(served, disk, dist, release, edited)


@quick
def test_what_cannot_fit_is_refused_before_any_work(served, disk, dist, release, mixed):
    error = release(upload=False).error
    assert "T-Q8_0.gguf (1.6 MB)" in error and "room for 3.3 MB" in error and "Without --no-upload" in error
    assert "T-F32.gguf (5.8 MB) alone" in release(PLAIN + 'types = ["q8_0", "f32"]').error
    assert "too-little-disk" in {it.code for it in release(upload=False, dry_run=True).diagnostics}
    served.add("org/mixed", mixed)
    assert "With --remote, the source's 1.1 MB" in release(source="org/mixed").error
    assert REPO not in served.repos and not dist.exists()
    assert release(source="org/mixed", remote=True).commit and disk.peak <= disk.size


@quick
def test_a_file_that_fails_in_a_later_round_keeps_all_from_appearing(served, disk, dist, release):
    keys = PLAIN + 'types = ["f16", { type = "bf16", chat_template = "{{ messages[0].role }}" }, "q8_0"]'
    model = release(keys)
    assert model.outcome == "check failed" and served.repos[REPO] == {} and len(served.large_files) == 1
    assert [(bool(it.problems), it.skipped) for it in model.builds] == [(False, False), (True, False), (False, True)]
    assert ggufs_in(dist) == ["T-BF16.gguf"] and not (dist / "manifest.json").exists()
    assert [it.skipped for it in release(keys).builds] == [True, False, True]  # it is not left to the last again


@quick
def test_a_file_that_was_removed_and_never_committed_is_built_again(served, disk, dist, release):
    served.before["batch"] = lambda: served.count("batch") == 3 and served.large_files.clear()  # the Hub's cleaning
    error = release().error
    assert "does not exist" in error and "built again" in error and served.repos[REPO] == {}
    model = release()
    assert [it.found for it in model.builds] == ["built", "missing", "missing", "missing"] and model.commit
    assert disk.peak <= disk.size
    assert_as_in_one_pass(served, disk, dist, release)


@pytest.mark.sweep
def test_an_interrupted_round_comes_first_and_its_saved_work_counts_as_room(served, disk, dist, release, monkeypatch):
    begun, produce = [], building.produce

    def stop(*_):
        raise KeyboardInterrupt

    def stopping_the_second(request):
        begun.append([file.key for file in request.outputs])
        request.run = request.run.replace(progress=stop if len(begun) == 2 else None)
        return produce(request)

    monkeypatch.setattr(building, "produce", stopping_the_second)
    with pytest.raises(KeyboardInterrupt):
        release()
    assert served.repos[REPO] == {} and list(dist.rglob("*.partial"))
    assert release().commit and begun[2] == begun[1] and disk.peak <= disk.size and not list(dist.glob(".*"))


@quick
def test_only_our_own_files_make_room(served, disk, dist, release):
    disk.leave(100 * MB)
    release(PLAIN + 'types = ["q8_0", "q5_0", "bf16"]')
    (dist / "T-Q5_0.gguf").write_bytes(b"mine" * 200_000)
    (dist / "other.gguf").write_bytes(b"mine too")
    disk.leave(MB // 4)
    model = release(PLAIN + 'types = ["q8_0", "q5_0", "bf16", "q4_0"]')
    assert (model.rounds, model.removed_from_folder) == (1, ["T-Q8_0.gguf"]) and disk.peak <= disk.size
    assert ggufs_in(dist) == ["T-BF16.gguf", "T-Q4_0.gguf", "T-Q5_0.gguf", "other.gguf"]
    assert "T-Q8_0.gguf" in served.repos[REPO]


@quick
def test_nothing_more_is_sent_once_a_private_repository_is_public(served, disk, release):
    served.before[r"POST /storage"] = served.private.clear
    assert "is public" in release(LADDER + "private = true").error
    assert len(served.large_files) == 1 and not served.commits


@quick
def test_a_commit_by_another_does_not_cost_the_rounds(served, disk, release):
    served.before["POST .*commit"] = lambda: served.repos[REPO].update({"notes.txt": b"mine"})
    assert release().commit and served.count("POST .*commit") == 2 and served.repos[REPO]["notes.txt"] == b"mine"


@pytest.mark.sweep
def test_a_file_that_the_hub_would_ignore_is_not_removed(served, disk, dist, release):
    served.ignored.add("T-F16.gguf")
    assert ".gitignore" in release().error and ggufs_in(dist) == ["T-F16.gguf"] and not served.commits


@pytest.mark.sweep
def test_a_tag_for_the_fp4_file_does_not_stop_a_round_without_it(served, disk, dist, release):
    keys = PLAIN + 'types = ["nvfp4", "f16"]\nprec_a4 = { ffn_up = true }\n'
    assert release(keys).rounds == 2
    disk.leave(6_200_000)
    keys += 'general_description = "Better"'
    assert release(keys).rounds == 2
    assert_as_in_one_pass(served, disk, dist, release, keys)


@pytest.mark.sweep
@pytest.mark.parametrize("served", ["xet"], indirect=True)
def test_a_file_stays_until_xet_has_taken_it(served, disk, dist, release):
    served.fail("POST /v1/shards", 400)
    error = release().error
    assert "a rerun only uploads" in error and "127.0.0.1" not in error and ggufs_in(dist) == ["T-F16.gguf"]
    served.faults.clear()
    served.fail("POST /v1/xorbs", 503, times=1)
    assert release().builds[1].found == "built" and not served.faults[0]["times"]
    assert_as_in_one_pass(served, disk, dist, release)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=8), st.integers(1, 30))
@quick
def test_every_round_fits_and_has_a_model_for_its_side_files(others, room):
    files = [
        Footprint(key=str(number), role="mmproj" if is_side else "model", size=size * MB, batch=number)
        for number, (size, is_side) in enumerate([(2, False), *others])
    ]
    rounds, left = in_rounds(files, room * MB)
    assert sorted([*left, *(it for each in rounds for it in each)], key=files.index) == files
    assert all(peak_of(each) <= room * MB and "model" in {it.role for it in each} for each in rounds)
    models, sides = ([it.size for it in files if (it.role == "model") == kind] for kind in (True, False))
    if max(models) + sum(sides) < 0.9 * room * MB:
        assert not left and (len(rounds) == 1 or sum(models + sides) > 0.9 * room * MB)


@pytest.mark.sweep
def test_calibrating_and_verifying_stay_within_the_disk(served, disk, dist, release, folder, tmp_path, monkeypatch):
    """The matrix is measured once, and the adapter is checked with a file of the release."""
    from tests.support.adapters import train

    train(folder, tmp_path / "lora")
    keys = 'types = ["q8_0", "q6_k", "q4_k_m"]\ncalibrate = "builtin"\nchunks = 4\ncontext = 64\n'
    keys += '[[model.adapter]]\nsource = "lora"\nname = "L"'
    measured, calibrate = [], building.calibrate
    monkeypatch.setattr(building, "calibrate", lambda *given, **more: measured.append(1) or calibrate(*given, **more))
    monkeypatch.setattr("hf2gguf.publishing.checks.convert", None)
    disk.leave(11 * MB)
    model = release(keys, "tiny", runtimes=[OLLAMA])
    assert model.commit and model.rounds > 1 and len(measured) == 1 and disk.peak <= disk.size
    builds = json.loads(served.repos[REPO]["manifest.json"])["builds"]
    assert ggufs_in(dist) == ["T-imatrix.gguf"] and all("gguf-verify" in it["checks"] for it in builds)
    assert_as_in_one_pass(served, disk, dist, release, keys, source="tiny", runtimes=[OLLAMA])
