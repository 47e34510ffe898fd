"""The sizes of the commands' mixtures of experts, and their limits. This imports no JAX."""

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.tools.models.shapes import Router, Shapes

TINY = Shapes(96, 192, 1, 48, router=Router(8, 2))


def for_check(devices: int, ep: int, platform: str) -> Shapes:
    """With the batch of one device, and enough experts on each for all of a token's visits."""
    widths, tokens = ((512, 768), 4096) if platform == "gpu" else ((48, 80), 256)
    return Shapes(*widths, 1, max(32, tokens // devices), router=Router(4 * max(2, ep), 3))


def resized(router: Router, experts: int | None, per_token: int | None) -> Router:
    experts = experts or router.num_experts
    per_token = per_token or min(router.num_experts_per_tok, experts)
    groups, kept = router.num_groups or 1, router.group_topk or 1
    if experts % groups or not kept <= per_token <= kept * experts // groups:
        raise UsageError(
            f"A token cannot visit {per_token} of {experts} experts, in {kept} of {groups} group(s). Change "
            "--experts-per-token or --experts."
        )
    return router._replace(num_experts=experts, num_experts_per_tok=per_token)


def within_the_oracles_reach(s: Shapes) -> Shapes:
    """Every rank holds all of a mixture's weights and tokens in float64."""
    entries = 3 * s.router.num_experts * s.hidden * s.ffn + s.batch * s.sequence * (s.hidden + s.ffn)
    flops = 18 * s.batch * s.sequence * s.router.num_experts_per_tok * s.hidden * s.ffn
    if entries > 1 << 28 or flops > 4e12:
        raise UsageError(
            f"The oracle of --layer moe takes up to 268 million numbers and 4 TFLOP, and this has "
            f"{entries / 1e6:,.0f} million and {flops / 1e12:,.1f}. Lower the flags under Sizes."
        )
    return s
