"""FalconMamba: a Mamba that norms its time steps, B and C."""

import math

from ..checkpoint.fields import Positive
from ..mapping.blocks.folded_factors import fold_factor
from ..mapping.blocks.mamba import Mamba, add_mamba1, set_mamba1_keys, stack_mixers
from ..mapping.builder import Model
from ..mapping.family import family


class FalconMamba(Mamba):
    """The keys and defaults of transformers' `FalconMambaConfig`."""

    mixer_rms_eps: Positive = 1e-6


@family(FalconMamba, "falcon_mamba", "FalconMambaForCausalLM")
def falcon_mamba(model: Model, config: FalconMamba) -> None:
    """Map a FalconMamba."""
    # llama.cpp has one epsilon for all norms. A gain on the input of a norm divides its epsilon by the square.
    gain = math.sqrt(config.rms_norm_eps / config.mixer_rms_eps)
    for block in stack_mixers(model, "mamba", config):
        add_mamba1(block, config.mixer)
        fold_factor(block, "ssm_x.weight", gain)
    set_mamba1_keys(model, config.mixer)
    model.set({"ssm.dt_b_c_rms": True})
