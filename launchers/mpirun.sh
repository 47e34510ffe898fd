#!/usr/bin/env bash
# Run a command on N ranks with Open MPI or MPICH:  launchers/mpirun.sh N [COMMAND...]
# The default command is `te-cgemm check`. MPIRUN names the program, and MPIRUN_ARGS adds flags such as --hostfile.
set -euo pipefail
ranks=${1:?usage: mpirun.sh N [COMMAND...]}
shift
[ $# -gt 0 ] || set -- te-cgemm check
mpirun=${MPIRUN:-mpirun}
read -ra flags <<<"${MPIRUN_ARGS:-}"

# Open MPI pins each rank to one core, which starves XLA's threads, and refuses more ranks than cores.
if [[ $("$mpirun" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
  flags+=(--bind-to none --oversubscribe)
  # Ranks on other hosts get only the variables that are named.
  for name in $(compgen -e); do
    [[ $name =~ ^((TE_CGEMM|NVTE|JAX|XLA|NCCL)_.*|(LD_LIBRARY_|PYTHON)?PATH)$ ]] && flags+=(-x "$name")
  done
fi
exec "$mpirun" -n "$ranks" "${flags[@]}" "$@"
