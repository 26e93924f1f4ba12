#!/usr/bin/env bash
# Six hospitals train on the breast-cancer table: a chain, 5 edges and 6 clients, each its own
# process, over TLS. Then the same model comes out of a simulation.
#
#   examples/consortium/run.sh [FOLDER]        (with .venv activated, or fl-chain installed)
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
[ -d "$here/../../.venv" ] && PATH=$here/../../.venv/bin:$PATH
work=${1:-$(mktemp -d)}
mkdir -p "$work/sites" && cd "$work"
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
# Equal models need equal thread counts. Real parties each have a passphrase of their own.
export OMP_NUM_THREADS=1 FL_CHAIN_PASSPHRASE=only-an-example

echo "== Each hospital gets its own rows, in $work"
for n in 1 2 3 4 5 6; do
    awk -v n=$n 'NR == 1 || NR % 6 == n - 1' "$here/../tabular/breast_cancer.csv" >sites/hospital$n.csv
done

echo "== A simulation, for the schema and for the model to expect"
fl-chain simulate "$here/settings.toml" --out simulation \
    --set data.source=sites --set data.label=diagnosis --set data.holdout=0

echo "== A development chain"
python "$here/chain.py" start >chain.url &
until [ -s chain.url ]; do sleep 0.1; done

echo "== Every party makes a key, and the owner collects the cards"
cat "$here/settings.toml" - >federation.toml <<EOF

[data]
schema = "simulation/schema.json"

[chain]
rpc = "$(cat chain.url)"

[deadlines]  # a round moves on as soon as everyone is in
upload = "5m"
relay = "10s"
resolve = "5m"
EOF
fl-chain keygen owner.json >owner.card.toml
for n in 1 2 3 4 5; do
    fl-chain keygen edge$n.json --url "https://127.0.0.1:$(python "$here/chain.py" port)" >>federation.toml
done
for n in 1 2 3 4 5 6; do  # a hospital's size is its count of rows, without the header
    fl-chain keygen hospital$n.json --size $(($(wc -l <sites/hospital$n.csv) - 1)) >>federation.toml
done
python "$here/chain.py" fund owner.json edge?.json
fl-chain deploy federation.toml --key owner.json

echo "== Edges and clients start; their logs are in $work"
for n in 1 2 3 4 5; do fl-chain edge federation.toml --key edge$n.json 2>edge$n.log & done
# --reproducible gives the simulation's randomness. A real client leaves it out, to keep its own secret.
clients=()
for n in 1 2 3 4 5 6; do
    fl-chain client federation.toml --key hospital$n.json --data sites/hospital$n.csv \
        --reproducible --out hospital$n.safetensors 2>hospital$n.log &
    clients+=($!)
done
for n in 1 2 3 4 5; do
    until grep -qs "listens on\|^error" edge$n.log; do sleep 0.2; done
done
fl-chain owner publish federation.toml --key owner.json
for client in "${clients[@]}"; do wait "$client"; done

fl-chain status federation.toml
cmp hospital1.safetensors simulation/model.safetensors
echo "The deployment and the simulation reached the same model."
