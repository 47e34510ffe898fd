"""Run the mixtures of `transformers` on random weights, and save each one's arrays and results as NAME.npz."""

import importlib

import numpy as np
import torch
import transformers

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 1, "num_key_value_heads": 1}
# The function in the manual, with the model's type, its block, and how its sizes differ from its class's defaults.
MODELS = {
    "mixtral": ("mixtral", "MixtralSparseMoeBlock", {}),
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeSparseMoeBlock", {"num_experts": 16, "norm_topk_prob": True}),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3MoE", {"n_routed_experts": 32}),
    "gpt_oss": ("gpt_oss", "GptOssMLP", {"num_local_experts": 16}),
    "llama4": ("llama4_text", "Llama4TextMoe", {}),
}

torch.manual_seed(0)
for name, (model_type, block_name, options) in MODELS.items():
    config = transformers.AutoConfig.for_model(model_type, **SIZES, moe_intermediate_size=24, **options)
    block = getattr(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), block_name)(config)
    for key, array in block.state_dict().items():
        # gpt-oss's experts are large enough to reach its clamps.
        deviation = 0 if "shared" in key else 1.5 if (name, key) == ("gpt_oss", "experts.gate_up_proj") else 0.25
        array.copy_(deviation * torch.randn(array.shape))
    x = torch.randn(8, 12, 16, requires_grad=True)
    y = block(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    y.backward(cotangent := torch.randn(x.shape))
    gradients = {f"d:{key}": weight.grad for key, weight in block.named_parameters() if "shared" not in key}
    weights = {f"w:{key}": array for key, array in block.state_dict().items()}
    np.savez(name, x=x.detach(), y=y.detach(), cotangent=cotangent, dx=x.grad, **weights, **gradients)
