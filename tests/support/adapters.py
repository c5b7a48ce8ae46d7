"""LoRA adapters, made and run by PEFT."""

import peft
import torch

from tests.support import tiny


def adapted(model, **settings):
    """The model with a random adapter."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 5, "target_modules": "all-linear"} | settings)).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def everything_of(model):
    """PEFT's settings for all linear layers, the embedding, the head, and fused experts with their routers."""
    kinds, embedding = ("Linear", "FalconLinear", "Conv1D"), getattr(model, "thinker", model).get_input_embeddings()
    modules = [name for name, it in model.named_modules() if type(it).__name__ in kinds or it is embedding]
    # Mamba multiplies by this one's weight without calling it, so PEFT's update has no effect, and is never trained.
    modules = [name for name in modules if not name.endswith("dt_proj")]
    parameters = [name for name, it in model.named_parameters() if it.ndim == 3 and ".experts." in name]
    blocks = {name.partition(".experts.")[0] for name in parameters}
    routers = {f"{block}.{router}" for block in blocks for router in ("gate", "router")} - set(modules)
    parameters += [name for name, _ in model.named_parameters() if name.removesuffix(".weight") in routers]
    return {"target_modules": modules, "target_parameters": parameters}


@torch.no_grad()
def train(base, adapter, rows=None, **settings):
    """Save a random adapter, and return PEFT's logits."""
    model = tiny.load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = adapted(model, **settings)
    model.save_pretrained(adapter)
    return model(torch.tensor([tiny.TOKENS])).logits[0].numpy()


def config_only(base, folder):
    """A folder with nothing of the base but its config."""
    folder.mkdir()
    (folder / "config.json").write_bytes((base / "config.json").read_bytes())
    return folder
