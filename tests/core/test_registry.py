"""The commands know an op only through its folder."""

import ast
import json

import pytest
from jobs import CLI, ROOT, SUPPORT

from te_cgemm._src.core.registry import all_ops, layer_names


@pytest.mark.slow
def test_a_toy_op_in_one_folder_shows_up_in_check_bench_and_explain(jobs):
    def report(command, *arguments, **env):
        layer = "--layer", "softsum", "--dtype", "float32", "--num-devices-per-process", 2, "--json"
        job = jobs.run(*CLI, "run", "-n", 1, SUPPORT / "with_toy_ops.py", command, *layer, *arguments, **env)
        assert job.status == 0, job.text
        return json.loads(job.stdout.replace("[rank 0] ", ""))

    checked = [(case["backend"], list(case["errors"])) for case in report("check")["cases"]]
    assert checked == [(name, ["output", "d_scale", "d_x"]) for name in ("xla", "detour")]

    timed = report("bench", "--rounds", 1, "--save", "winners")["cases"][1]["candidates"]
    assert [row["name"] for row in timed if row["seconds"]] == ["plain", "xla", "detour", "auto"]

    (layer,) = report("explain", TE_CGEMM_WINNERS="winners")["layers"]
    fastest = min(timed, key=lambda row: row["seconds"]).get("backends", [["off"]])[0][0]
    assert (layer["forward"], layer["reason"]) == (fastest, "the winner of a saved benchmark")


def test_no_command_spells_the_name_of_an_op_or_of_a_layer():
    names = {*layer_names(), *(op.name for op in all_ops())} - {"gemm"}  # That is also a kind of kernel.
    tools = ROOT / "te_cgemm/_src/tools"
    found = [
        (path.name, node.value)
        for path in tools.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if tools / "models" not in path.parents and isinstance(node, ast.Constant) and node.value in names
    ]
    assert found == []
