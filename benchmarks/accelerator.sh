#!/usr/bin/env bash
# Run the parity check and one case of every benchmark on the local GPU, with random weights and no downloads.
#
# usage: accelerator.sh [SMALL [LARGE]]   shapes as for `python -m benchmarks --random`; LARGE is trained with LoRA
#
# It requires jaxmem[cuda,bench] and a CUDA build of torch. It exits within $LIMIT seconds (590), runs the
# benchmarks that have targets first, and reports any that failed or were skipped.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export XLA_PYTHON_CLIENT_PREALLOCATE=false XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 # PyTorch shares the device
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
export JAX_COMPILATION_CACHE_DIR=$temporary_directory/compiled
status=0

run_module() {
  local remaining_seconds=$((${LIMIT:-590} - SECONDS))
  echo "# at $SECONDS s: ${*//$temporary_directory\//}" >&2
  if ((remaining_seconds <= 0)); then
    echo "# SKIPPED: time limit reached" >&2 && status=1
  elif ! timeout "$remaining_seconds" python -m "$@"; then
    echo "# FAILED or timed out" >&2 && status=1
  fi
}
run_small() { run_module benchmarks --brief --json --model "$temporary_directory/small" "$@"; }
run_large() { run_module benchmarks --brief --json --model "$temporary_directory/large" --lora 16 "$@"; }

run_module benchmarks.models "${1:-Qwen3-0.6B}" "$temporary_directory/small"
run_module benchmarks.parity "$temporary_directory/small"
run_small sft
run_small grpo
run_module benchmarks.models "${2:-Qwen2.5-7B}" "$temporary_directory/large"
run_large beam
run_large sft
run_large grpo
run_small beam align sample kmeans
run_large sample
run_large align
exit "$status"
