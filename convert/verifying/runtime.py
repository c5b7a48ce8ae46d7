"""Call llama.cpp in a child process, because it aborts on some bad files. The child runs `child.py`."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error


class RuntimeFailure(Error):
    pass


def in_child(function: str, *arguments: Any, timeout: float | None = None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "request"), Path(folder, "answer")
        request.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-P", "-m", f"{__package__}.child", request, answer]
        try:
            done = subprocess.run(command, capture_output=True, timeout=timeout, check=False)  # type: ignore[arg-type]
        except subprocess.TimeoutExpired:
            raise RuntimeFailure(f"it did not end within {timeout} s") from None
        if answer.exists() and not done.returncode:
            return pickle.loads(answer.read_bytes())
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    causes = [line for line in lines if any(word in line.lower() for word in ("error", "assert", "abort"))]
    ending = f"crashed with signal {-done.returncode}" if done.returncode < 0 else "failed"
    raise RuntimeFailure(f"it {ending}: {(causes or lines[-1:] or ['no message'])[0].strip():.300}")
