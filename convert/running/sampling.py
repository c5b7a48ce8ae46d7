"""Sample continuations of many prompts at once."""

from collections import deque
from collections.abc import Collection, Iterator

import torch
from transformers import NoRepeatNGramLogitsProcessor

from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step

from ..text.chunks import token_spans
from .runner import LayerRunner
from .stepping import stepping

# No run of this many tokens comes twice in a sequence. That ends loops, and still lets code repeat its names.
_NEVER_REPEATED = 10
_STEPS_IN_A_LOG_LINE = 16


def sample(
    runner: LayerRunner, first_token: int, prompts: Iterator[list[int]], stops: Collection[int], draws: torch.Tensor
) -> list[list[int]]:
    """The tokens that follow `first_token` in each row: a prompt, and then what the model samples at temperature 1.

    `draws` has a number between 0 and 1 for each token of each row. A row that samples a stop token goes on with
    another prompt, so no step is wasted. `prompts` must not run out. Raises `Error` if the model cannot generate.
    """
    rows, length = draws.shape
    unread = [deque(next(prompts)) for _ in range(rows)]
    tokens = torch.zeros((rows, length), dtype=torch.long)
    tokens[:, 0] = torch.tensor([prompt.popleft() for prompt in unread])
    with stepping(runner.model, first_token, rows, length - 1) as step:
        for position in range(1, length):
            chosen = _drawn(step(tokens[:, position - 1]), tokens[:, :position], draws[:, position])
            for row, prompt in enumerate(unread):
                if prompt:
                    chosen[row] = prompt.popleft()
                elif chosen[row] in stops:
                    prompt.extend(next(prompts))
            tokens[:, position] = torch.tensor(chosen)
            if position % _STEPS_IN_A_LOG_LINE == 0:
                log_step("Generated %d of %d tokens in each of %d sequences", position, length, rows)
    return tokens.tolist()


def _drawn(logits: torch.Tensor, earlier: torch.Tensor, draws: torch.Tensor) -> list[int]:
    """The token of each row at which the summed probabilities pass its draw. So every device uses the same draws."""
    without_loops = NoRepeatNGramLogitsProcessor(_NEVER_REPEATED)
    chosen: list[int] = []
    earlier, draws = earlier.to(logits.device), draws.to(logits.device)
    for start, stop in token_spans(*logits.shape):
        allowed = without_loops(earlier[start:stop], logits[start:stop])
        sums = allowed.softmax(-1).cumsum(-1)
        totals = sums[:, -1:]
        if totals.isnan().any():
            raise Error("The source itself gives NaN or infinity in transformers. Download or export it again.")
        chosen += torch.searchsorted(sums, (1 - draws[start:stop, None]) * totals).flatten().tolist()
    return chosen
