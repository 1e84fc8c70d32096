#!/usr/bin/env bash
# Installs the committed project into new environments outside the checkout, and uses it there:
# the base from a built wheel, and the commands from a git URL.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
python=$project/.venv/bin/python
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"

git clone -q "$project" source
"$python" -m build -q --wheel --outdir . source
"$python" -m zipfile -l crossent-*.whl | grep crossent/py.typed

"$python" -m venv base
base/bin/pip install -q crossent-*.whl
base/bin/python -c "
import crossent as ce
loss, gradient = ce.value_and_grad(ce.softmax_cross_entropy)([[20.0, 0.0]], [0])
assert abs(loss / 2.0611536e-9 - 1) < 1e-7 and gradient[0, 0] == -gradient[0, 1] < 0"
if base/bin/crossent train 2> message; then exit 1; fi
grep -F 'pip install ".[cli]"' message
test "$(wc -l < message)" = 1
for module_extra in torch:torch transformers:transformers networks:cli; do
    if base/bin/python -c "from crossent.${module_extra%:*} import *" 2> message; then exit 1; fi
    tail -n 1 message | grep -F "pip install \".[${module_extra#*:}]\""
done

"$python" -m venv commands
commands/bin/pip install -q "crossent[cli] @ git+file://localhost$project"
commands/bin/crossent train
printf 'truth,p\n1,0.5\n0,0.5\n' | commands/bin/crossent score - --truth truth --prob p --json |
    grep -F '"cross_entropy": 0.693147'
echo "The installations work."
