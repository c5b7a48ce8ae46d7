"""Forward hooks on matmuls. PyTorch's own are on modules, which miss an expert's matmul and any fused one."""

import torch


class ForwardHook:
    """Called around each weight's matmul. Each method does nothing until a subclass overrides it.

    `name` is that of transformers' parameter, and `expert` is 0 for a single matrix. It is also called for
    matmuls that only llama.cpp has: see `Site.is_multiplied`.
    """

    def before(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """Called with a matmul's inputs. Returns the inputs to multiply, which may be changed ones."""
        return inputs

    def after(self, name: str, expert: int, outputs: torch.Tensor) -> torch.Tensor:
        """Called with a matmul's outputs. Returns those to go on with."""
        return outputs

    def looked_up(self, name: str, rows: torch.Tensor) -> None:
        """Called with the rows of an embedding that a batch uses."""
