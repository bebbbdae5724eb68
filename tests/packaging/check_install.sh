#!/usr/bin/env bash
# Install the last commit in two ways, each into a new environment outside the checkout, and run a user's script there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH HF_PARALLEL_CONFIG
cp "$checkout/tests/packaging/their_script.py" .

check() {
    local bin=$scratch/$1/bin port
    "$python" -m venv "$1"
    "$bin/pip" install --quiet --no-compile --constraint "$checkout/constraints.txt" "$2"
    "$bin/hf-parallel" --help > /dev/null
    "$bin/python" their_script.py --output_dir "$1-alone" --use_cpu > /dev/null
    port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    "$bin/accelerate" launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port "$port" \
        -m hf_parallel their_script.py --parallel_config pp=2 --output_dir "$1-pipeline" > /dev/null
    "$python" - "$1" <<'PYTHON'
import json, math, sys
alone, pipeline = (json.load(open(f"{sys.argv[1]}-{run}/report.json")) for run in ("alone", "pipeline"))
assert pipeline["parameters"] < alone["parameters"], "The model was not split."
pairs = list(zip(alone["losses"], pipeline["losses"], strict=True))
assert pairs and all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs), pairs
print(f"{sys.argv[1]}: pp=2 logs the {len(pairs)} losses of one process.")
PYTHON
}

git clone --quiet "$checkout" source # A stale build/ in the checkout would end up in the wheel.
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./source
check wheel dist/*.whl
check git "git+file://$checkout"
