import pytest

from support import ggufs, packers, tiny
from support.commands import run


def test_only_the_needed_files_are_downloaded_and_they_serve_offline(hub, folder, clean_gguf, out):
    for stray in ("pytorch_model.bin", "training_args.bin", "model.onnx"):
        (folder / stray).write_bytes(b"large")
    hub.add("org/tiny", folder)
    run("hf2gguf", "org/tiny", out, "--revision", "main", env=hub.env)
    assert ggufs.types(out) == ggufs.types(clean_gguf)
    assert not hub.count(r"\.(bin|onnx)")
    online = out.read_bytes()
    run("hf2gguf", "org/tiny", out, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert out.read_bytes() == online


@pytest.mark.parametrize(
    ("request_", "status", "code", "message"),
    [
        ("resolve", 403, "GatedRepo", "is gated. Accept its terms"),
        ("api", 404, "RepoNotFound", "neither a folder nor a Hub model"),
        ("api", 404, "RevisionNotFound", "has no revision"),
        ("api", 429, None, "rate limit"),
        ("api", 503, None, "HTTP 503"),
    ],
)
def test_a_failure_gives_its_cause(hub, clean, out, request_, status, code, message):
    hub.add("org/tiny", clean)
    hub.fail(request_, status, code=code)
    assert message in run("hf2gguf", "org/tiny", out, env=hub.env, code=1).stderr


def test_offline_with_nothing_cached(hub, out):
    assert "HF_HUB_OFFLINE" in run("hf2gguf", "org/tiny", out, env=hub.env | {"HF_HUB_OFFLINE": "1"}, code=1).stderr


def test_a_rerun_resumes_an_interrupted_download(hub, tmp_path, out):
    hub.add("org/tiny", tiny.build(tmp_path / "model", save={"max_shard_size": "1MB"}))
    hub.fail("GET .*model-00002", "drop", times=1)
    hub.fail("GET .*model-00002", 400)
    assert "a rerun resumes" in run("hf2gguf", "org/tiny", out, env=hub.env, code=1).stderr
    hub.faults.clear()
    run("hf2gguf", "org/tiny", out, env=hub.env)
    assert hub.count("GET .*model-00001") == 1


@pytest.mark.parametrize("packer", ["nvfp4", "awq"])
def test_remote_gives_the_same_bytes_and_stores_no_weights(hub, tmp_path, out, packer):
    packers.quantize(folder := tiny.build(tmp_path / "model", hidden_size=512), packers.PACKERS[packer])
    hub.add("org/tiny", folder)
    for outcome in (429, 503, "drop"):
        hub.fail("GET .*safetensors", outcome, times=1)
    run("hf2gguf", "org/tiny", out, "--remote", env=hub.env)
    assert not list(tmp_path.glob("hub-home/**/*.safetensors"))
    run("hf2gguf", "org/tiny", downloaded := tmp_path / "downloaded.gguf", env=hub.env)
    assert out.read_bytes() == downloaded.read_bytes()


def test_a_server_that_ignores_ranges(hub, clean, out):
    hub.add("org/tiny", clean)
    hub.ignores_ranges = True
    assert "ignores range requests" in run("hf2gguf", "org/tiny", out, "--remote", env=hub.env, code=1).stderr
