"""A mixture of experts and all its gradients, derived by hand, in NumPy's float64. It knows nothing of devices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Routed(NamedTuple):
    scores: np.ndarray  # [tokens, experts], positive.
    is_chosen: np.ndarray
    margins: np.ndarray  # For each token, by how much the closest decision was won.


def route(x: np.ndarray, gate_kernel: np.ndarray, expert_bias: np.ndarray | None, router: Any) -> Routed:
    """`router` has the arguments of `moe` that describe it. Its scores are "softmax" or "sigmoid"."""
    logits, count = x.astype(np.float64) @ gate_kernel.astype(np.float64), router.num_experts_per_tok
    is_softmax = router.score_function == "softmax"
    scores = np.exp(logits - logits.max(1, keepdims=True)) if is_softmax else _sigmoid(logits)
    merit = (logits if is_softmax else scores) + (0 if expert_bias is None else expert_bias.astype(np.float64))
    margins = np.full(len(x), np.inf)
    if router.num_groups:
        by_group = np.sort(merit.reshape(len(x), router.num_groups, -1))
        is_kept, margins = _best(by_group[..., -(count // router.group_topk) :].sum(2), router.group_topk)
        merit = np.where(np.repeat(is_kept, by_group.shape[2], 1), merit, -np.inf)
    is_chosen, lead = _best(merit, count)
    return Routed(scores, is_chosen, np.minimum(margins, lead))


def moe(
    operands: Mapping[str, np.ndarray], router: Any, dy: np.ndarray, aux_loss_coeff: float
) -> dict[str, np.ndarray]:
    """With SiLU. The gradients are those of `(output * dy).sum() + aux_loss`."""
    o = {name: value.astype(np.float64) for name, value in operands.items()}
    x, dy = o["x"].reshape(-1, dy.shape[-1]), dy.astype(np.float64).reshape(-1, dy.shape[-1])
    scores, is_chosen, _ = route(x, o["gate_kernel"], o.get("expert_bias"), router)
    count, is_softmax = router.num_experts_per_tok, router.score_function == "softmax"
    # A single expert's weight is its softmax over all experts, or its sigmoid as it is.
    in_total = is_chosen if count > 1 else np.full_like(is_chosen, is_softmax)
    total = (scores * in_total).sum(1, keepdims=True) if in_total.any() else np.ones((len(x), 1))
    shares = scores * is_chosen / total

    y, d_shares, d = np.zeros_like(x), np.zeros_like(scores), {name: np.zeros_like(value) for name, value in o.items()}
    dx = d["x"].reshape(x.shape)
    for expert, rows in enumerate(map(np.flatnonzero, is_chosen.T)):
        gate, up = np.split(x[rows] @ o["wi"][expert], 2, axis=1)
        gate, up = gate + o["wi_0_bias"][expert], up + o["wi_1_bias"][expert]
        opening, weight = _sigmoid(gate), router.scaling_factor * shares[rows, expert, None]
        active = gate * opening * up
        result = active @ o["wo"][expert] + o["wo_bias"][expert]
        y[rows] += weight * result
        d_shares[rows, expert] = router.scaling_factor * (result * dy[rows]).sum(1)

        d_result = weight * dy[rows]
        d_active = d_result @ o["wo"][expert].T
        d_gate, d_up = d_active * up * opening * (1 + gate * (1 - opening)), d_active * gate * opening
        d_both = np.hstack([d_gate, d_up])
        dx[rows] += d_both @ o["wi"][expert].T
        d["wi"][expert], d["wo"][expert] = x[rows].T @ d_both, active.T @ d_result
        for name, rows_gradient in (("wi_0_bias", d_gate), ("wi_1_bias", d_up), ("wo_bias", d_result)):
            d[name][expert] = rows_gradient.sum(0)

    d_scores = (is_chosen * d_shares - in_total * (d_shares * shares).sum(1, keepdims=True)) / total
    whole = scores.sum(1, keepdims=True)
    price = aux_loss_coeff * router.num_experts / (count * len(x) ** 2) * is_chosen.sum(0)
    paid = (scores / whole * price).sum(1, keepdims=True)
    d_logits = (d_scores + (price - paid) / whole) * (scores if is_softmax else scores * (1 - scores))
    dx += d_logits @ o["gate_kernel"].T
    d["gate_kernel"] = x.T @ d_logits
    results = {"output": y.reshape(o["x"].shape), "aux_loss": paid.sum()}
    return results | {f"d_{name}": value for name, value in d.items()}


def _best(merit: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Which entries of each row are its `count` largest, and their lead over the rest."""
    falling = np.pad(-np.sort(-merit), ((0, 0), (0, 1)), constant_values=-np.inf)
    return merit >= falling[:, count - 1, None], falling[:, count - 1] - falling[:, count]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
