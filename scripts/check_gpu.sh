#!/usr/bin/env bash
# The tests and benchmarks on a GPU, from source with whatever Python $PYTHON names.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" JAX_PLATFORMS=cpu

OMP_NUM_THREADS=1 CROSSENT_BACKENDS=cuda CROSSENT_EXAMPLES=4 "$PYTHON" -m pytest -q -n 16 \
    -k "cuda or (gpu and not without_gpu)" tests/gpu \
    tests/formulas tests/api/test_{errors,layouts,linear}.py
for benchmark in rows linear llama; do
    "$PYTHON" "benchmarks/gpu_$benchmark.py"
done
