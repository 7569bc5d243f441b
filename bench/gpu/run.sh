#!/usr/bin/env bash
# Runs the GPU tests and the live comparison from a bundle. See `run.sh --help`.
exec "${PYTHON:-python3}" "$(dirname "$0")/bench/gpu/parts.py" "$@"
