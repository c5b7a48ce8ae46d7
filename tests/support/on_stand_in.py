"""Usage: python -m tests.support.on_stand_in RUNS.json. Prints what each run made the stand-in device do.

A run has the name of a public function, its `arguments` and `options`, and any attributes for the `backend`.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import hf2gguf
from hf2gguf.running.devices import Device
from tests.support.stand_in_device import PLACE, Backend


def counts_of(run):
    Backend.counts.clear()
    with (
        mock.patch("hf2gguf.measuring.prepared.open_device", lambda _name: Device(PLACE, "stand-in")),
        mock.patch.multiple(Backend, **{"has_cholesky": False} | run.get("backend", {})),
    ):
        getattr(hf2gguf, run["function"])(*run["arguments"], **run["options"])
    return dict(Backend.counts)


if __name__ == "__main__":
    print(json.dumps({name: counts_of(run) for name, run in json.loads(Path(sys.argv[1]).read_text()).items()}))
