#!/usr/bin/env bash
# Deploys a federation on this machine: a chain, 5 edges, and a client for each sites/NAME.csv in the
# working folder, each its own process, over TLS. The sites agree on a schema and train, and each
# saves its result as out/NAME. The last status is kept as status.json.
#
#   deploy.sh SETTINGS.toml LABEL [OPTION OF EACH CLIENT]...
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tables=(sites/*.csv)
if [ $# -lt 2 ] || [ ! -f "${tables[0]}" ] || [ -e federation.toml ]; then
    echo "usage: $0 SETTINGS.toml LABEL, in a folder with sites/*.csv and no federation.toml yet" >&2
    exit 2
fi
settings=$1 label=$2
shift 2
[ -d "$here/../../.venv" ] && PATH=$here/../../.venv/bin:$PATH
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
# All parties share this machine's cores. Real parties each have a passphrase of their own.
export OMP_NUM_THREADS=1 FL_CHAIN_PASSPHRASE=only-an-example

# Starts a party, and logs to logs/NAME.log.
start() {
    "${@:2}" 2>"logs/$1.log" &
    echo $! >"logs/$1.pid"
}
failed() {
    echo "$1 has failed:" >&2
    tail "logs/$1.log" >&2
    exit 1
}
# Waits until a party has written a text to a file.
await() {
    until grep -qs "$2" "${3:-logs/$1.log}"; do
        kill -0 "$(cat "logs/$1.pid")" 2>/dev/null || failed "$1"
        sleep 0.2
    done
}

echo "== One site lists its columns"
columns=$(fl-chain schema --from "${tables[0]}" --label "$label")

echo "== A development chain"
mkdir -p keys logs out
start chain python "$here/chain.py" start >chain.url
await chain http chain.url

echo "== Every party makes a key, and the owner collects the cards"
cat "$settings" - >federation.toml <<EOF
$columns

[chain]
rpc = "$(cat chain.url)"

[deadlines]  # a round moves on as soon as everyone is in
upload = "5m"
relay = "10s"
resolve = "5m"
EOF
edges=(edge{1..5}) sites=()
fl-chain keygen keys/owner.json >keys/owner.card.toml
for edge in "${edges[@]}"; do
    fl-chain keygen "keys/$edge.json" --url "https://127.0.0.1:$(python "$here/chain.py" port)"
done >>federation.toml
for table in "${tables[@]}"; do  # a site's size is its count of rows, without the header
    site=$(basename "$table" .csv)
    sites+=("$site")
    fl-chain keygen "keys/$site.json" --size $(($(wc -l <"$table") - 1))
done >>federation.toml
python "$here/chain.py" fund keys/owner.json keys/edge?.json
fl-chain deploy federation.toml --key keys/owner.json

echo "== Edges and clients start; their logs are in $PWD/logs"
for edge in "${edges[@]}"; do
    start "$edge" fl-chain edge federation.toml --key "keys/$edge.json"
done
for site in "${sites[@]}"; do
    start "$site" fl-chain client federation.toml --key "keys/$site.json" \
        --data "sites/$site.csv" --out "out/$site" "$@"
done
for edge in "${edges[@]}"; do await "$edge" "listens on"; done
for site in "${sites[@]}"; do await "$site" "waiting for"; done

echo "== The sites agree on a schema ($SECONDS s)"
fl-chain schema federation.toml --key keys/owner.json

echo "== They train ($SECONDS s)"
fl-chain owner publish federation.toml --key keys/owner.json
for site in "${sites[@]}"; do wait "$(cat "logs/$site.pid")" || failed "$site"; done

echo "== Each site has its result in $PWD/out ($SECONDS s)"
fl-chain status federation.toml --json >status.json
fl-chain status federation.toml
