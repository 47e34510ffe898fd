"""Run the mixture of experts of the model in `transformers` that the argument names, on given.npz."""

import sys

import numpy as np
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

given = {name: torch.tensor(value) for name, value in np.load("given.npz").items()}
experts, ffn, hidden = given["wo"].shape
shared = {"hidden_size": hidden, "num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 4}
if sys.argv[1] == "Mixtral":
    block = MixtralSparseMoeBlock(
        transformers.MixtralConfig(**shared, intermediate_size=ffn, num_local_experts=experts)
    )
else:
    routing = {"n_routed_experts": experts, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    block = DeepseekV3MoE(transformers.DeepseekV3Config(**shared, **routing, moe_intermediate_size=ffn))
    block.gate.e_score_correction_bias.copy_(given["expert_bias"])
    block.shared_experts.down_proj.weight.data.zero_()
weights = {"gate_kernel": block.gate.weight, "wi": block.experts.gate_up_proj, "wo": block.experts.down_proj}
for name, weight in weights.items():
    weight.data.copy_(given[name].mT)
y = block(x := given["x"].requires_grad_())
torch.sin(y + 1).sum().backward()
np.savez("expected.npz", y=y.detach(), x=x.grad, **{name: weight.grad.mT for name, weight in weights.items()})
