#!/usr/bin/env bash
# Submit jaxmem to a Slurm GPU cluster. Shortly before the time limit, the job saves a checkpoint and requeues itself.
#
# usage: slurm.sh --name NAME --minutes N [OPTION ...] -- JAXMEM_ARGUMENT ...
#
#   --minutes N         time limit of each allocation
#   --nodes N           nodes (1)
#   --gpus N            GPUs on each node (8)
#   --cpus N            cores on each node (8 for each GPU)
#   --memory SIZE       memory on each node (64G for each GPU)
#   --grace SECONDS     time before the limit at which to start saving (300)
#   --install DIR       install this checkout with its Python and extras in DIR, on a shared file system, and
#                       run from there. Otherwise the nodes run --jaxmem, which must have cuda and the other extras
#   --extra FLAG        passed to sbatch, such as --partition=a100. Repeatable

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

minutes='' nodes=1 gpus=8 cpus='' memory='' grace=300 install=''
parse_options "minutes nodes gpus cpus memory grace install" "" "$@"
require_options minutes
validate_minimum 1 minutes nodes gpus grace
: "${cpus:=$((8 * gpus))}" "${memory:=$((64 * gpus))G}"
validate_minimum 1 cpus
# Slurm may send the signal a minute early. With no time left for work, the job would only requeue itself.
((minutes * 60 > grace + 60)) || exit_with_error "--minutes $minutes leaves no time before a --grace of $grace seconds"
((grace <= 65535)) || exit_with_error "--grace takes at most 65535 seconds, not $grace"
[[ $memory =~ ^[0-9]+([KMGTkmgt][Bb]?)?$ ]] || exit_with_error "--memory takes a size such as 512G, not '$memory'"
require_program sbatch

validation_options=()
[[ $install ]] || validation_options+=(--installed --cuda)
# A job that this one depends on may not have written its recipe or run yet.
# sbatch accepts -d LIST, -dLIST and any unambiguous prefix of --dependency.
[[ " ${extra[*]}" != *" --dep"* && " ${extra[*]}" != *" -d"* ]] || validation_options+=(--mounted)
resolve_extras "${validation_options[@]}"
if [[ $install ]]; then
  [[ $install == /* ]] || install=$PWD/$install
  # The nodes may lack this machine's interpreters, so uv downloads one into the shared directory.
  run_or_print env "UV_MANAGED_PYTHON=${UV_MANAGED_PYTHON:-1}" "UV_PYTHON_INSTALL_DIR=$install/python" \
    "$checkout/launch/install.sh" "$install" "cuda${package_extras:+,$package_extras}"
  jaxmem=$install/venv/bin/jaxmem
fi

host_setup='unset JAXMEM_HOSTS'
if ((nodes > 1)); then
  device_ids=0
  for ((i = 1; i < gpus; i++)); do device_ids+=,$i; done
  host_setup="# By default, JAX assigns one GPU to each Slurm task.
export JAXMEM_HOSTS=auto JAX_LOCAL_DEVICE_IDS=$device_ids"
fi

job_script="#!/bin/bash
$host_setup
export PYTHONUNBUFFERED=1
# The first task to exit must not kill one that is still saving.
srun --export=ALL --ntasks=$nodes --cpus-per-task=$cpus --kill-on-bad-exit=0 --wait=600 \\
  $(quote_arguments "$jaxmem" "${jaxmem_args[@]}")
status=\$?
if ((status == 143 && \${SLURM_RESTART_COUNT:-0} < $restarts)); then scontrol requeue \"\$SLURM_JOB_ID\"; fi
exit \$status"

# Without B:, the signal is sent directly to the tasks. Sent through srun, SIGTERM would become SIGKILL.
submit_command=(sbatch "--job-name=$name" "--nodes=$nodes" --ntasks-per-node=1 "--gpus-per-node=$gpus"
  "--cpus-per-task=$cpus" "--mem=$memory" "--time=$minutes" "--signal=TERM@$grace" --requeue
  --output=%x-%j.log --open-mode=append --export=ALL "${extra[@]}")

if [[ $dry_run ]]; then
  printf "# Values not shown: %s\n%s <<'END'\n%s\nEND\n" \
    "${env_names[*]:-none}" "$(quote_arguments "${submit_command[@]}")" "$job_script"
else
  for i in "${!env_names[@]}"; do export "${env_names[i]}=${env_values[i]}"; done
  "${submit_command[@]}" <<<"$job_script"
fi
