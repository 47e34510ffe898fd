"""Variables that say that this process is one of several, even where they do not say enough to join the others."""

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError

_SLURM_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script and salloc's shell are steps of one task each.
_ONLY_IN_A_JOB = (Variable.JAX_COORDINATOR, Variable.COORDINATOR_ADDRESS, "JOB_COMPLETION_INDEX")
_SIZES = (
    "JAX_NUM_PROCESSES",
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "FLUX_JOB_SIZE",
    "LWS_GROUP_SIZE",
)
_RANKS = ("JAX_PROCESS_ID", "RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
HOW_TO_JOIN = f"To join them, set JAX_PROCESS_ID, JAX_NUM_PROCESSES and {Variable.JAX_COORDINATOR}."
_means_to_be_alone = False


def run_alone() -> None:
    """Note that the user or the launcher has asked for a job of one process."""
    global _means_to_be_alone
    _means_to_be_alone = True


def refuse_to_go_on_alone(remedy: str) -> None:
    """Raise if this process, which has joined no job, is meant to have peers. Each would train a model of its own."""
    env = environment.whole()
    # A rank's child inherits the launcher's variables, but is no rank.
    if _means_to_be_alone or Variable.JOINED_PID in env or env.get("JAX_NUM_PROCESSES") == "1":
        return
    signs = [name for name in _ONLY_IN_A_JOB if env.get(name)]
    signs += [name for name in _SIZES if _number(env, name) > 1]
    signs += [name for name in _RANKS if _number(env, name) > 0]
    if is_slurm_task(_number(env, "SLURM_STEP_ID")) and _number(env, "SLURM_STEP_NUM_TASKS") > 1:
        signs.append("SLURM_STEP_NUM_TASKS")
    if signs:
        raise UsageError(f"{signs[0]}={env[signs[0]]} says that this process is one of several. {remedy}")


def is_slurm_task(step: int) -> bool:
    return 0 <= step < _SLURM_FIRST_SPECIAL_STEP


def _number(env: dict[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
