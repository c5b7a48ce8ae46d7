"""A runtime's server that crashes, hangs or is interrupted gives a verdict, and leaves no process."""

import json
import sys

import psutil
import pytest

from gguf_tools import Error
from gguf_tools.container.parts import read_model
from gguf_tools.runtimes.installed import check_folders, runtimes_in
from hf2gguf.verifying.behaviour.server import one_line
from hf2gguf.verifying.behaviour.session import Setup
from hf2gguf.verifying.behaviour.trial import observe

SERVER = """#!{python} -S
import http.server, json, os, pathlib, subprocess, sys, time
if "--version" in sys.argv:
    sys.exit("version: 1234 (abcdef)")
child = subprocess.Popen(["sleep", "60"])
pathlib.Path({notes!r}).write_text(json.dumps([[os.getpid(), child.pid], dict(os.environ), sys.argv]))
print("0.00.1 W load: an error that does no harm", flush=True)
{at_start}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{{"tokens": [1]}}')
    def do_POST(self):
        {when_asked}
        self.do_GET()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture
def observed(clean_gguf, tmp_path):
    notes, program = tmp_path / "notes.json", tmp_path / "llama-server"

    def go(at_start="", when_asked="", check=lambda _: None):
        program.write_text(
            SERVER.format(python=sys.executable, notes=str(notes), at_start=at_start, when_asked=when_asked)
        )
        program.chmod(0o755)
        return observe(*runtimes_in([tmp_path]), Setup(read_model(clean_gguf), 1), {"tokens": check})

    yield go
    started = [psutil.Process(pid) for pid in json.loads(notes.read_text())[0] if psutil.pid_exists(pid)]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(started, 0.2)[1])


@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        (
            {"at_start": "sys.exit('error: cannot read /home/me/My Files/m.gguf')"},
            "ended with code 1: error: cannot read m.gguf",
        ),
        (
            {"when_asked": "print('GGML_ASSERT(x) failed', flush=True); os.kill(os.getpid(), 9)"},
            "crashed with signal 9: GGML_ASSERT(x) failed",
        ),
        ({"when_asked": "time.sleep(60)"}, "gave no answer in 2 s"),
        pytest.param({"at_start": "time.sleep(60)"}, "did not start in 2 s", marks=pytest.mark.sweep),
    ],
)
def test_a_crash_or_a_hang_is_a_verdict(fault, sentence, observed, monkeypatch):
    monkeypatch.setattr(Setup, "patience", 2 if "2 s" in sentence else 60)
    found = observed(**fault)
    assert (found.runtime, found.held, list(found.not_checked)) == ("llama.cpp b1234", [], ["tokens"])
    assert found.differences["loading"].text == f"The server {sentence}."


def test_an_interrupt_stops_the_server(observed):
    def interrupt(_session):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        observed(check=interrupt)


def test_the_server_is_on_loopback_with_none_of_the_users_settings(observed, tmp_path, monkeypatch):
    users = {"LLAMA_ARG_CHAT_TEMPLATE": "chatml", "OLLAMA_MODELS": str(tmp_path), "http_proxy": "not a proxy"}
    for name, value in (users | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    assert observed().held == ["loading", "tokens"]
    _, environment, arguments = json.loads((tmp_path / "notes.json").read_text())
    assert not environment.keys() & users and environment["HOME"] != str(tmp_path)
    assert arguments[-4:-1] == ["--host", "127.0.0.1", "--port"]


def test_folders_without_a_server(tmp_path):
    with pytest.raises(Error, match="Give --runtimes the folder"):
        check_folders([tmp_path])
    (tmp_path / "llama-cli").touch(0o755)
    check_folders([tmp_path])  # it sufficed once
    (tmp_path / "llama-server").touch(0o755)
    with pytest.raises(Error, match="does not tell its version"):
        runtimes_in([tmp_path])


def test_a_log_line_keeps_its_words_and_loses_its_folders():
    assert one_line("cannot open 'C:\\Users\\me\\m.gguf'\n") == "cannot open 'm.gguf'"
    assert one_line("token </s> in 3/4 of and/or /a/b.cpp:5") == "token </s> in 3/4 of and/or b.cpp:5"
