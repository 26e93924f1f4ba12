"""A user's own Solidity rule in sealed rounds. Brownie's build holds the examples."""

import json
import shutil

import pytest

from fl_chain import InputError, LocalFederation, RoundFailed
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.bytecode import outside_reads
from fl_chain.chain.node import Node, from_hex, to_hex
from fl_chain.chain.private_rule import private_judge
from fl_chain.chain.releases import is_code_of
from fl_chain.protocol.rules import RULES
from tools.artifacts import ROOT

BUILD = ROOT / "build/contracts"
SELECTOR = Artifact("Mean").topic("judge")[:4]


@pytest.fixture
def artifacts(tmp_path):
    """The shipped contracts, and these rules."""
    folder = shutil.copytree(SHIPPED, tmp_path / "artifacts")
    for rule in ("Nearest", "ScriptedRule", "CallerRule"):
        shutil.copy(BUILD / f"{rule}.json", folder)
    return folder


def test_it_gives_the_public_verdict_and_the_rpc_node_never_runs_it(
    artifacts, updates, monkeypatch
):
    updates[2], updates[5] = -updates[2], None
    with LocalFederation(8, rule="Nearest", artifacts=artifacts) as federation:
        public = federation.aggregate(updates)

    seen, request = {}, Node.request

    def listening(node, method, *params):
        seen.setdefault(node.url, []).append(json.dumps(params))
        return request(node, method, *params)

    monkeypatch.setattr(Node, "request", listening)
    with LocalFederation(8, rule="Nearest", artifacts=artifacts, distances="sealed") as federation:
        sealed = federation.aggregate(updates)
    assert (sealed.model_hash, sealed.log.weights) == (public.model_hash, public.log.weights)
    assert sealed.log.weights.integers[2] == 0

    to_the_node = "".join(seen.pop(federation.node.url))
    to_others = "".join(call for calls in seen.values() for call in calls)
    distance = int(sealed.log.measurements.squared_distances[1, 0])
    for secret in (f"0x{SELECTOR.hex()}", f"{distance:016x}", f"{sealed.log.norms[0]:024x}"):
        assert (secret in to_the_node, secret in to_others) == (False, True)
    assert all(url.startswith("http://127.0.0.1:") for url in seen)


def test_a_rule_with_storage_is_refused(artifacts):
    with pytest.raises(InputError, match=r"looks at storage.*distances=public"):
        LocalFederation(8, rule="ScriptedRule", artifacts=artifacts, distances="sealed")


@pytest.mark.parametrize(
    ("code", "reads"),
    [
        ("5f54", ["storage"]),
        ("6054", []),
        ("425ffa", ["other accounts", "the block or the transaction"]),
        ("00fe5442", []),
        ("600456fe5b5f54", ["storage"]),
    ],
    ids=["a load", "a pushed byte", "a call and the time", "data", "code after invalid()"],
)
def test_what_code_reads_is_told_from_its_instructions(code, reads):
    assert outside_reads(bytes.fromhex(code)) == reads


@pytest.mark.parametrize(
    "judge",
    ["365f5f37365ffd", "601656", "60015ff3"],
    ids=["reverts with its input", "runs out of gas", "answers rubbish"],
)
def test_a_failing_rule_ends_its_round_and_its_input_stays_out_of_the_log(
    artifacts, updates, caplog, judge
):
    # Any other function, such as minClients, returns 1.
    code = f"5f3560e01c63{SELECTOR.hex()}14601657" + "60015f5260205ff3" + "5b" + judge
    caplog.set_level("DEBUG", "fl_chain")
    with LocalFederation(8, rule="CallerRule", artifacts=artifacts, distances="sealed") as fed:
        address = fed.contract.registry.rule().address
        fed.contract.private_judge = private_judge(from_hex(code), address, fed.contract.address)
        with pytest.raises(RoundFailed, match="no weights were fixed before the deadline"):
            fed.aggregate(updates)
        norm = fed.edges[0].state.inbox.held[0].norm
    assert "the rule gave no verdict" in caplog.text
    assert f"{norm:x}" not in caplog.text
    assert str(norm) not in caplog.text


def test_only_a_shipped_rules_very_code_gets_its_twin(sealed):
    rule, contract = sealed.contract.registry.rule().address, sealed.contract.address
    code = from_hex(sealed.node.request("eth_getCode", to_hex(rule), "latest"))
    assert private_judge(code, rule, contract) is RULES["spectral"]
    for place in (*range(0, len(code), 397), len(code) - 1):
        other = code[:place] + bytes([code[place] ^ 1]) + code[place + 1 :]
        assert not is_code_of(Artifact("Spectral"), other)
    assert not is_code_of(Artifact("Spectral"), code + b"\0")
    assert not is_code_of(Artifact("Mean"), code)
