"""`te-cgemm bench --single-gpu`: one rank's work with no other rank, over whole GEMMs of the same arithmetic."""

from collections.abc import Callable, Sequence

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import AUTO, Choice
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.core.workload.base import Workload
from te_cgemm._src.tools.tune.attempts import Row
from te_cgemm._src.tools.tune.candidates import Candidate, at_best_settings, choice_of
from te_cgemm._src.tools.tune.layers import GEMM_ROW, timed_case
from te_cgemm._src.tools.workloads import running_on


def bench_one_rank(
    workload: Workload, asked: Sequence[str], link_bandwidth: float, rounds: int, on_round: Callable[[], None]
) -> Row:
    share = workload.one_rank()
    if unable := set(asked) - {AUTO, *share.backends}:
        raise UsageError(
            f"--single-gpu cannot run the backend {unable.pop()}. Give one of {', '.join((*share.backends, AUTO))}."
        )

    def build(choice: Choice | None) -> Candidate:
        try:
            with running_on(workload, choice), recording_decisions() as decisions:
                return Candidate(share.compile(link_bandwidth), {}, choice_of(workload, decisions))
        except NotImplementedError as refusal:
            if asked:
                raise
            return Candidate(row={"skipped": f"is left out: {refusal}"})

    candidates = {GEMM_ROW: Candidate(share.whole_gemms())}
    for name in asked or [name for name in workload.backends_to_time() if name in share.backends]:
        candidates[name] = build(None) if name == AUTO else at_best_settings(workload, name, build)
    if share.unforced_name and not asked:
        candidates[share.unforced_name] = build(None)
    case = timed_case(workload, candidates, rounds, on_round)
    gemm_seconds = case["candidates"][0]["seconds"]
    for row, candidate in zip(case["candidates"], candidates.values(), strict=True):
        if candidate.run:
            row["cost"] = row["seconds"] / gemm_seconds
        link_seconds = share.looped_back_bytes(candidate.choice) / link_bandwidth if candidate.choice else 0
        if link_seconds:
            row |= {"link_seconds": link_seconds, "over_limit": row["seconds"] / max(gemm_seconds, link_seconds)}
    return case
