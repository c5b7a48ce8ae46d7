"""The child process of `in_child`: it makes one pickled call, and pickles the result."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    request, answer = map(Path, sys.argv[1:])
    call = pickle.loads(request.read_bytes())
    answer.write_bytes(pickle.dumps(call()))
