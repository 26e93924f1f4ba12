#!/usr/bin/env bash
# Six hospitals train on the breast-cancer table, as separate programs. Then the same model comes
# out of a simulation.
#
#   examples/consortium/run.sh [FOLDER]        (with .venv activated, or fl-chain installed)
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[ -d "$here/../../.venv" ] && PATH=$here/../../.venv/bin:$PATH
work=${1:-$(mktemp -d)}
mkdir -p "$work/sites" && cd "$work"

echo "== Each hospital gets its own rows, in $work"
for n in 1 2 3 4 5 6; do
    awk -v n=$n 'NR == 1 || NR % 6 == n - 1' "$here/../tabular/breast_cancer.csv" >sites/hospital$n.csv
done

# --reproducible gives the simulation's randomness. A real client leaves it out, to keep its own secret.
"$here/deploy.sh" "$here/settings.toml" diagnosis --reproducible

echo "== A simulation, under the schema that the hospitals agreed on"
# Equal models need equal thread counts, and the sizes that the hospitals registered.
sizes=$(sed -n 's/^size = //p' federation.toml | paste -sd, -)
OMP_NUM_THREADS=1 fl-chain simulate "$here/settings.toml" --out simulation --set "sizes=[$sizes]" \
    --set data.source=sites --set data.schema=out/hospital1/schema.json --set data.holdout=0
cmp out/hospital1/model.safetensors simulation/model.safetensors
echo "The deployment and the simulation reached the same model."
