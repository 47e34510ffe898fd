"""An MoE block and all its gradients, derived by hand, in NumPy's float64. It knows nothing of devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Routed(NamedTuple):
    scores: np.ndarray  # [tokens, experts], positive.
    is_chosen: np.ndarray
    margins: np.ndarray  # For each token, by how much the closest decision was won.


def route(x: np.ndarray, gate_kernel: np.ndarray, expert_bias: np.ndarray | None, router: Any) -> Routed:
    """Choose each token's experts. `router` has the arguments of `moe`, with the scores "softmax" or "sigmoid"."""
    per_token = router.num_experts_per_tok
    logits = x.astype(np.float64) @ gate_kernel.astype(np.float64)
    if router.score_function == "softmax":
        scores = np.exp(logits - logits.max(1, keepdims=True))
        ranked = logits
    else:
        scores = ranked = _sigmoid(logits)
    if expert_bias is not None:
        ranked = ranked + expert_bias.astype(np.float64)
    group_margins = np.full(len(x), np.inf)
    if router.num_groups:
        by_group = np.sort(ranked.reshape(len(x), router.num_groups, -1))
        group_scores = by_group[..., -(per_token // router.group_topk) :].sum(2)
        is_kept, group_margins = _top_k(group_scores, router.group_topk)
        ranked = np.where(np.repeat(is_kept, by_group.shape[2], 1), ranked, -np.inf)
    is_chosen, expert_margins = _top_k(ranked, per_token)
    return Routed(scores, is_chosen, np.minimum(group_margins, expert_margins))


def moe(
    operands: Mapping[str, np.ndarray], router: Any, dy: np.ndarray, aux_loss_coeff: float
) -> dict[str, np.ndarray]:
    """Return the results of a block with SiLU, and the gradients of `(output * dy).sum() + aux_loss`."""
    arrays = {name: value.astype(np.float64) for name, value in operands.items()}
    hidden = dy.shape[-1]
    x = arrays["x"].reshape(-1, hidden)
    dy = dy.astype(np.float64).reshape(-1, hidden)
    per_token = router.num_experts_per_tok
    is_softmax = router.score_function == "softmax"

    scores, is_chosen, _ = route(x, arrays["gate_kernel"], arrays.get("expert_bias"), router)
    # A single expert's weight is its softmax over all experts, or its sigmoid as it is.
    in_total = is_chosen if per_token > 1 else np.full_like(is_chosen, is_softmax)
    total = (scores * in_total).sum(1, keepdims=True) if in_total.any() else np.ones((len(x), 1))
    shares = scores * is_chosen / total

    y = np.zeros_like(x)
    d_shares = np.zeros_like(scores)
    grads = {name: np.zeros_like(value) for name, value in arrays.items()}
    dx = grads["x"].reshape(x.shape)  # A view.
    for expert in range(is_chosen.shape[1]):
        rows = np.flatnonzero(is_chosen[:, expert])
        wi = arrays["wi"][expert]
        wo = arrays["wo"][expert]
        gate, up = np.split(x[rows] @ wi, 2, axis=1)
        gate = gate + arrays["wi_0_bias"][expert]
        up = up + arrays["wi_1_bias"][expert]
        sigmoid = _sigmoid(gate)
        activated = gate * sigmoid * up
        result = activated @ wo + arrays["wo_bias"][expert]
        weight = router.scaling_factor * shares[rows, expert, None]
        y[rows] += weight * result

        d_shares[rows, expert] = router.scaling_factor * (result * dy[rows]).sum(1)
        d_result = weight * dy[rows]
        d_activated = d_result @ wo.T
        d_gate = d_activated * up * sigmoid * (1 + gate * (1 - sigmoid))
        d_up = d_activated * gate * sigmoid
        d_hidden = np.hstack([d_gate, d_up])
        dx[rows] += d_hidden @ wi.T
        grads["wi"][expert] = x[rows].T @ d_hidden
        grads["wo"][expert] = activated.T @ d_result
        grads["wi_0_bias"][expert] = d_gate.sum(0)
        grads["wi_1_bias"][expert] = d_up.sum(0)
        grads["wo_bias"][expert] = d_result.sum(0)

    # The auxiliary loss is linear in each token's normalized scores, with a factor for each expert.
    score_sums = scores.sum(1, keepdims=True)
    aux_factors = aux_loss_coeff * router.num_experts / (per_token * len(x) ** 2) * is_chosen.sum(0)
    aux_losses = (scores / score_sums * aux_factors).sum(1, keepdims=True)

    d_scores = (is_chosen * d_shares - in_total * (d_shares * shares).sum(1, keepdims=True)) / total
    d_scores = d_scores + (aux_factors - aux_losses) / score_sums
    d_logits = d_scores * (scores if is_softmax else scores * (1 - scores))
    dx += d_logits @ arrays["gate_kernel"].T
    grads["gate_kernel"] = x.T @ d_logits
    results = {"output": y.reshape(arrays["x"].shape), "aux_loss": aux_losses.sum()}
    return results | {f"d_{name}": grad for name, grad in grads.items()}


def _top_k(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return which entries of each row are its `count` largest, and their lead over the rest."""
    descending = np.pad(-np.sort(-values), ((0, 0), (0, 1)), constant_values=-np.inf)
    last_chosen = descending[:, count - 1]
    return values >= last_chosen[:, None], last_chosen - descending[:, count]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
