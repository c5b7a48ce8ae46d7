"""DeepSeek V2."""

from typing import Literal

from gguf import ExpertGatingFuncType
from pydantic import Field

from ..checkpoint.fields import Count, Flag, Length, Size
from ..mapping.blocks.deepseek import DeepSeek, add_deepseek
from ..mapping.blocks.experts import EXPERT_COUNT
from ..mapping.builder import Model
from ..mapping.family import family


class DeepSeekV2(DeepSeek):
    """The keys and defaults of transformers' `DeepseekV2Config`."""

    assumed_values = {"scoring_func": "softmax"}

    vocab_size: Size = 102400
    intermediate_size: Size = 11008
    max_position_embeddings: Length = 2048
    first_k_dense_replace: Count = 0
    n_routed_experts: Size = Field(64, validation_alias=EXPERT_COUNT)
    n_shared_experts: Count | None = 2
    moe_intermediate_size: Size = 1407
    norm_topk_prob: Flag = False
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"


@family(DeepSeekV2, "deepseek_v2", "DeepseekV2ForCausalLM")
def deepseek_v2(model: Model, config: DeepSeekV2) -> None:
    """Map a V2, whose router takes a softmax."""
    is_grouped = config.topk_method != "greedy"
    if not is_grouped:
        config = config.model_copy(update={"n_group": 1})
    add_deepseek(model, config, ExpertGatingFuncType.SOFTMAX)
    model.require(not config.norm_topk_prob, "norm_topk_prob on V2")
    if is_grouped:
        model.warnings.append(
            "llama.cpp ranks a group of experts by its best two, and this model by its best one, so some tokens get "
            "other experts. Any converter's file has this limit."
        )
