"""`llama-cli -hf REPO:LABEL` must fetch the file of that label, or the recipe is refused."""

import hashlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gguf_tools import Error
from hf2gguf import publish
from hf2gguf.publishing.labels import SIDE_FILE_WORDS, check_names, fetched, tag_of
from hf2gguf.publishing.manifest import Build, File
from tests.support.commands import ROOT, TOOLS
from tests.support.releases import recipe_in

COMMIT = "a" * 40


class Listing(BaseHTTPRequestHandler):
    """The three routes that llama.cpp uses. Each file holds its own name, so none loads."""

    def do_GET(self):
        path, names = self.path.partition("?")[0], self.server.names
        if path.endswith("/refs"):
            body = json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]})
        elif "/tree/" in path:
            files = [{"type": "file", "path": it, "oid": hashlib.sha1(it.encode()).hexdigest()} for it in names]
            body = json.dumps(files)
        elif body := path.partition(f"/resolve/{COMMIT}/")[2]:
            self.server.fetched.add(body)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def b9222(tmp_path_factory):
    """Gives what the real program fetches from a repository with these names, but for the projector, which it adds."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Listing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def fetch(label, names):
            server.names, server.fetched, home = sorted(names), set(), str(tmp_path_factory.mktemp("cache"))
            own = {"MODEL_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "LLAMA_CACHE": home, "HOME": home}
            command = [TOOLS / "llama-cli", "-hf", f"org/M:{label}" if label else "org/M", "-t", "1"]
            subprocess.run(command, env=own, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=False)
            return sorted(name for name in server.fetched if not name.startswith("mmproj-"))

        yield fetch
        server.shutdown()


def build(label, role="model", stem="M-", parts=1):
    names = [f"{stem}{label}{f'-{at + 1:05}-of-{parts:05}' * (parts > 1)}.gguf" for at in range(parts)]
    files = [File(name=name, size_bytes=1, sha256="") for name in names]
    known = {"fingerprint": "", "bits_per_weight": 1, "runtime_requirements": []}
    return Build(type=label, role=role, label=label, files=files, **known)


@pytest.mark.parametrize(
    ("label", "names", "expected"),
    [
        ("5bpw", "M-4.5bpw M-5bpw", "M-4.5bpw"),
        ("8GB", "M-18GB M-8GB", "M-18GB"),
        ("F16", "M-BF16 M-F16", "M-BF16"),
        ("M-F16", "M-BF16 M-F16", "M-F16"),
        ("q4_k", "M-Q4_K_M M-Q4_K", "M-Q4_K"),
        ("3.5bpw", "M-3-5bpw M-3.5bpw", "M-3-5bpw"),
        ("Q8_0", "M-Q8_0-00001-of-00002 M-Q8_0-00002-of-00002", "M-Q8_0-00001-of-00002"),
        ("00002", "M-Q8_0-00002-of-00002", None),
        ("Q8_0", "a-imatrix-Q8_0 mmproj-x-Q8_0 mtp-x-Q8_0 x-Q8_0", "x-Q8_0"),
        ("Q8_0", "X-mtp-Q8_0", None),
        ("Q8_0", "X-MTP-Q8_0", "X-MTP-Q8_0"),
        (None, "M-F16 M-Q8_0 M-lora-x_F16 N-Q4_K_M", "N-Q4_K_M"),
        (None, "M-F16 M-lora-x_Q8_0", "M-lora-x_Q8_0"),
        (None, "M-imatrix M-lora-x_F16 M-mixed", "M-lora-x_F16"),
    ],
)
def test_we_know_what_b9222_fetches(label, names, expected, b9222):
    names, expected = [f"{name}.gguf" for name in names.split()], expected and f"{expected}.gguf"
    assert next(iter(b9222(label, names)), None) == fetched(label, names, in_b9222=True) == expected


def test_the_rule_of_the_newer_source_is_ours():
    source = (ROOT / ".cache/llama.cpp/common/download.cpp").read_text()
    assert '"(^|[-./])" + t + "[.-]", std::regex::icase' in source and '{"Q4_K_M", "Q8_0"}' in source
    table = source.partition("> sidecars = {")[2].partition("};")[0]
    assert tuple(table.split('"')[3::4]) == SIDE_FILE_WORDS
    assert fetched("F16", ["M-BF16.gguf", "M-F16.gguf"]) == "M-F16.gguf"


def test_each_tag_of_a_full_release_fetches_its_file(b9222):
    models = [*map(build, ("BF16", "F16", "Q4_K_M", "4GB", "for_4GB", "3.5bpw")), build("Q8_0", parts=2)]
    sides = [build("F16", "mmproj", "mmproj-M-"), build("Q8_0", "mtp", "mtp-M-"), build("F16", "lora", "M-lora-x_")]
    (warning,) = check_names([*models, *sides], "M-imatrix.gguf", ["README.md"])
    assert "b9222" in warning.text and ":M-F16" in warning.text
    names = ["M-imatrix.gguf", *(file.name for each in (*models, *sides) for file in each.files)]
    for model in models:
        assert b9222(tag_of(model, names), names) == [file.name for file in model.files]


@pytest.mark.parametrize(
    ("builds", "foreign", "message"),
    [
        ([build("4.5bpw"), build("5bpw")], [], "REPO:5bpw` would fetch M-4.5bpw.gguf"),
        ([build("18GB"), build("8GB")], [], "b9222 would fetch M-18GB.gguf"),
        ([build("F16", stem="M-Q8_0-"), build("Q8_0", stem="M-Q8_0-")], [], "would fetch M-Q8_0-F16.gguf"),
        ([build("Q8_0")], ["A-q8_0.gguf"], "take A-q8_0.gguf out of the repository"),
        ([build("Q8_0")], ["old/M-Q8_0.gguf"], "take old/M-Q8_0.gguf out"),
        ([build("Q8_0"), build("q8_0", parts=2)], [], "file name of another type"),
        ([build("IMATRIX")], [], "as the importance matrix does"),
        ([build("F16"), build("Q8_0", "lora", "M-lora-x_")], [], "take the adapter M-lora-x_Q8_0.gguf for the model"),
    ],
)
def test_names_that_mislead_llama_cpp_are_refused(builds, foreign, message):
    with pytest.raises(Error, match=message):
        check_names(builds, "M-imatrix.gguf", foreign)


@pytest.mark.usefixtures("mixed")
@pytest.mark.parametrize(
    "types",
    [
        '["q4_k", { type = "f16", label = "q4_k_m" }]',
        '[{ type = "auto", requantize = false }, { type = "q4_0", label = "nvfp4" }]',
        '[{ type = "q4_0", label = "4.5bpw" }, { type = "q5_0", label = "5bpw" }]',
        '[{ type = "q4_0", label = "x-00001-of-00002" }]',
        '[{ type = "q4_0", label = "mtp" , split_max_tensors = 4 }]',
    ],
)
def test_a_recipe_is_refused_before_any_work(types, tmp_path):
    try:
        recipe = recipe_in(tmp_path, f'verify = "none"\nrequantize = true\ntypes = {types}', "mixed")
        (model,) = publish(recipe, tmp_path, upload=False).models
        complaint = model.error
    except Error as error:
        complaint = str(error)
    assert "label" in complaint and not (tmp_path / "T-GGUF").exists()
