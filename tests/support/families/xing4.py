import math

import torch

from tests.support import tiny
from tests.support.families import _added
from tests.support.families._row import Row
from tests.support.families._settings import LATENT, MSCALED, ROUTED


def _add_mixers(tensors):
    """While the streams are equal, these matrices give zero. Each block then reads their mean, and adds to them all."""
    shapes = {"hc_fn": (24, 4, 128), "hc_base": (24,), "hc_scale": (3,)}
    shapes = {f"{block}_hc.{name}": shape for block in ("attn", "ffn") for name, shape in shapes.items()}
    for name, tensor in _added.noise(_added.in_layers(shapes)).items():
        if name.endswith("base"):
            tensor[:8] = torch.tensor([-math.log(3)] * 4 + [0] * 4)
        tensors[name] = (tensor - tensor.mean(1, keepdim=True)).flatten(1) if name.endswith("fn") else tensor


def build(folder, settings):
    """Gives the logits of the DeepSeek V3 that it is made from."""
    expected = tiny.logits(tiny.build(folder, "deepseek_v3", **settings))
    from_deepseek_v3(folder)
    return expected


def from_deepseek_v3(folder, **changes):
    tiny.edit_tensors(folder, _add_mixers)
    own = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "mhc_h_res_clamp_min": -30, "mhc_h_res_clamp_max": 30}
    own |= {"model_type": "xing4_0", "architectures": ["Xing4_0ForCausalLM"], "scoring_func": "sigmoid"}
    tiny.edit_json(folder / "config.json", "num_mtp_layers", "num_nextn_predict_layers", **own | changes)


ROPE = MSCALED | {"mscale": 1.0, "mscale_all_dim": 1.0}
ROWS = {
    "xing4_0": Row(LATENT | ROUTED | {"q_lora_rank": 64, "rope_parameters": ROPE}, build=build, in_transformers=False)
}
