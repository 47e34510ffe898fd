"""One rank's part of `te-cgemm check`. Every rank ends up with the same report."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax

from te_cgemm._src.compat.compiling import options_for_exact_sums
from te_cgemm._src.core.choice import AUTO, PLAIN, Choice, everywhere, label
from te_cgemm._src.core.dispatch import automatic
from te_cgemm._src.core.mesh import EP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Arrays, Trial, Workload
from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.tools.check import evidence
from te_cgemm._src.tools.check.compare import FP8_LIMIT, FP8_ORACLE_LIMIT, LIMITS, Comparison
from te_cgemm._src.tools.check.report import Report, case_report
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.request import CheckRequest
from te_cgemm._src.tools.workloads import arrange, backends_of, make_workload, recipe_of, running_on


def run_check(request: CheckRequest, begin: Callable[[str], None] = lambda step: None) -> Report:
    mesh, shapes, about = arrange(request)
    cases: list[Report] = []
    warnings: list[str] = []
    with jax.set_mesh(mesh), exact_float32(), recipe_of(request):
        for dtype, kind in itertools.product(request.dtype or ["bfloat16"], request.kinds):
            begin(f"checking {kind}-{dtype}")
            workload = make_workload(kind, shapes, dtype, mesh, for_check=True, seed=request.seed)
            backends = backends_of(kind, request.backend or [AUTO], warnings)
            for variant in workload.variants_to_check():
                choices = _choices(variant, backends)
                cases += check_workload(variant, choices)
                warnings += [caveat for choice in choices for _, caveat in variant.stand_in_peers(choice).values()]
    if request.has_experts and mesh.shape[EP_AXIS] == 1:
        warnings.append("The EP size is 1, so no all-to-all was checked.")
    elif not request.has_experts and mesh.shape[TPSP_AXIS] == 1:
        warnings.append("The TPSP size is 1, so no all-gather or reduce-scatter was checked.")
    return {
        "ok": all(case["ok"] for case in cases),
        **about,
        "quantize_recipe": request.quantize_recipe,
        "sizes": shapes.to_json(),
        "oracle_tokens": workload.oracle_tokens,
        "cases": cases,
        "warnings": list(dict.fromkeys(filter(None, warnings))),
    }


def check_workload(workload: Workload, choices: Sequence[Choice]) -> Iterator[Report]:
    """Yield a case for each choice and each name among the workload's trials."""
    limit = FP8_ORACLE_LIMIT if current_recipe() else LIMITS[workload.dtype]
    reference_limit = FP8_LIMIT if current_recipe() else limit
    trials = workload.trials()
    # The reference is the plain step. It is judged by the oracle too, so that a fault that both share cannot hide.
    reference = None
    if any(trial.oracle is None for trial in trials):
        reference = (
            workload.step(collective=False).lower(*trials[0].arguments).compile(options_for_exact_sums() or None)
        )
    references: list[Arrays] = [reference(*trial.arguments)[0] if reference else {} for trial in trials]
    trust = [
        _against_oracle(results, trial, "the reference", limit) if results and trial.oracle else []
        for trial, results in zip(trials, references, strict=True)
    ]
    for choice in choices:
        with running_on(workload, choice):
            compiled = workload.step(collective=True).lower(*trials[0].arguments).compile()
        own_problems = evidence.backend_problems(compiled.as_text(), workload.footprints(choice))
        problems = list(dict.fromkeys(problem for rank in all_gather("check", own_problems) for problem in rank))
        by_case: defaultdict[str, list[Comparison]] = defaultdict(list)
        for trial, expected, trusted in zip(trials, references, trust, strict=True):
            results = compiled(*trial.arguments)[0]
            if trial.oracle:
                by_case[trial.case] += _against_oracle(results, trial, label(choice), limit) + trusted
            else:
                pairing = same_shard_of(expected)
                by_case[trial.case] += compare_everywhere(results, pairing, label(choice), "reference", reference_limit)
        peers = {name: kind for name, (kind, _) in workload.stand_in_peers(choice).items()}
        for case, comparisons in by_case.items():
            yield case_report(case, choice, limit, comparisons, problems) | {"peers": peers}


def _choices(workload: Workload, backends: Sequence[str]) -> list[Choice]:
    """`auto` stands for all that it may choose at other sizes or on other devices, and for what it chooses here."""
    call = workload.call
    asked: list[Choice] = []
    for name in backends:
        if name == AUTO:
            asked += [*workload.choices_to_check(), automatic(call).choice or everywhere(PLAIN, len(call.products))]
        else:
            asked.append(everywhere(name, len(call.products)))
    return list(dict.fromkeys(call.configure(choice, forced=True) for choice in asked))


def _against_oracle(results: Arrays, trial: Trial, subject: str, limit: float) -> list[Comparison]:
    assert trial.oracle
    rounded = {name: array for name, array in results.items() if name not in trial.exact}
    exact = {name: results[name] for name in trial.exact}
    comparisons = compare_everywhere(rounded, trial.oracle, subject, "oracle", limit)
    return comparisons + compare_everywhere(exact, trial.oracle, subject, "oracle", 0.0)
