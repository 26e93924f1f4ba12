"""Plays a federation's contract by hand, with plain Shamir shares and eth-account's signatures."""

import os

import brownie
import pytest
from eth_account import Account
from eth_hash.auto import keccak

from tests import plain

ONE = 10**18
UPLOAD, RELAY, RESOLVE = 1000, 200, 3000
IDLE, RECORDING, ATTESTING, RESOLVING, FILTERING, OPENING, COMMITTED, ABORTED = range(8)
FIRST_MODEL, NEXT_MODEL = b"\x01" * 32, b"\x02" * 32
WEIGHTS, MEMORY, NO_MEMORY = b"\x03" * 32, b"\x04" * 32, bytes(32)
VIEWING = 86_400


class Reverted(Exception):
    pass


def reverts(error):
    """Brownie writes a custom error as `Name: arguments`."""
    return pytest.raises(Reverted, match=rf"^{error}(: .*)?$")


def amendment(edges, clients=(), removed=(), f=1, invited=100, seconds=None, models=1000):
    """`edges` are accounts, and `clients` are (id, account, size)."""
    terms = (f, invited, *(seconds or (UPLOAD, RELAY, RESOLVE)), models)
    return terms, [(edge, b"\x07" * 32) for edge in edges], list(clients), list(removed), b"{}"


def ballot(too_short=(), too_long=(), flagged=(), weights=WEIGHTS, memory=MEMORY):
    return bitmap(too_short), bitmap(too_long), bitmap(flagged), weights, memory


def bitmap(members):
    return sum(1 << member for member in members)


def address(number):
    return f"0x{number:040x}"


def hash_of(*words):
    """Solidity's keccak256(abi.encode(…)) of integers and hashes."""
    return keccak(b"".join(w.to_bytes(32, "big") if isinstance(w, int) else w for w in words))


def deploy_roster(rule, first, t=1, e=1, max_norm=1000 * ONE):
    return brownie.Roster.deploy((t, e, max_norm, rule), first, {"from": brownie.accounts[0]})


def deploy_public(roster):
    return brownie.Federation.deploy(roster, {"from": brownie.accounts[0]})


def deploy_sealed(roster):
    return brownie.SealedFederation.deploy(roster, VIEWING, {"from": brownie.accounts[0]})


def serve(roster, federation):
    roster.serve(federation, brownie.ZERO_ADDRESS, {"from": brownie.accounts[0]})
    return federation


def deploy(rule, first, t=1, e=1, max_norm=1000 * ONE, create=deploy_public):
    """The federation and its roster, owned by the first account."""
    roster = deploy_roster(rule, first, t, e, max_norm)
    return serve(roster, create(roster)), roster


def deploy_code(name, abi, code, *args):
    """Deploys code that is not in brownie's build."""
    data = brownie.web3.eth.contract(abi=abi, bytecode=code).constructor(*args).data_in_transaction
    created = brownie.accounts[0].transfer(data=data).contract_address
    return brownie.Contract.from_abi(name, created, abi, persist=False)


def builtin(value):
    """Brownie's return values compare loosely, and crash beside a plain list of integers."""
    if isinstance(value, tuple | list):
        return [builtin(item) for item in value]
    return bytes(value) if isinstance(value, bytes) else value


def skip(seconds):
    brownie.chain.sleep(seconds)
    brownie.chain.mine()


class Table:
    """A public federation, with the keys of all its parties."""

    create, norm = staticmethod(deploy_public), ONE

    def __init__(self, rng, rule, clients=6, edges=5, t=1, e=1, f=1, sizes=None, invited=100):
        self.t, self.e = t, e
        accounts = brownie.accounts
        self.owner, self.edges, self.stranger = accounts[0], accounts[1 : edges + 1], accounts[9]
        self.clients = [Account.create() for _ in range(clients)]
        self.rule = rule.deploy({"from": self.owner})
        enrolled = [(i, c.address, sizes[i] if sizes else 1) for i, c in enumerate(self.clients)]
        self.first_amendment = amendment(self.edges, enrolled, f=f, invited=invited)
        self.contract, self.roster = self.deploy()
        self.start(rng)

    def deploy(self):
        return deploy(self.rule, self.first_amendment, self.t, self.e, create=self.create)

    def start(self, rng):
        self.rng, self.clients = rng, list(self.clients)
        self.directions = plain.unit_directions(rng, len(self.clients))
        self.norms = [self.norm] * len(self.clients)
        self.measurements = plain.measurements_of(self.directions)
        self.number = 0

    def by(self, edge):
        return {"from": self.edges[edge]}

    @property
    def by_owner(self):
        return {"from": self.owner}

    @property
    def anyone(self):
        return {"from": self.stranger}

    @property
    def status(self):
        return self.contract.status().dict()

    @property
    def round(self):
        return self.contract.getRound(self.number).dict()

    def members(self, bitmap):
        return list(self.contract.members(bitmap))

    def manifest(self, client, norm=None, signer=None, number=None, contract=None, chain_id=None):
        norm, manifest_hash = self.norms[client] if norm is None else norm, os.urandom(32)
        message = {
            "round": self.number if number is None else number,
            "client": self.clients[client].address,
            "norm": norm,
            "manifestHash": manifest_hash,
        }
        kinds = ["uint256", "address", "uint256", "bytes32"]
        types = {"Manifest": [{"name": n, "type": k} for n, k in zip(message, kinds, strict=True)]}
        domain = {
            "name": "fl-chain",
            "version": "1",
            "chainId": chain_id or brownie.chain.id,
            "verifyingContract": contract or self.contract.address,
        }
        signed = (signer or self.clients[client]).sign_typed_data(domain, types, message)
        vs = signed.s | (signed.v - 27) << 255
        return client, norm, manifest_hash, signed.r.to_bytes(32, "big"), vs.to_bytes(32, "big")

    def open(self):
        if not any(self.contract.modelHash()):
            self.contract.publishModel(FIRST_MODEL, 100, {"from": self.owner})
        self.number += 1
        return self.contract.openRound(self.by(0))

    def record(self, clients=None):
        clients = range(len(self.clients)) if clients is None else clients
        return self.contract.record(self.number, [self.manifest(c) for c in clients], self.anyone)

    def attest(self, edge, clients=None):
        uploads = self.round["recorded"] if clients is None else sum(1 << c for c in clients)
        return self.contract.attest(self.number, self.status["records"], uploads, self.by(edge))

    def deal(self):
        self.packed = self.measurements.pack()
        self.shares = plain.shamir(self.rng, self.packed, 2 * self.t, len(self.edges))

    def post(self, edge, shares=None):
        shares = self.shares[edge] if shares is None else shares
        return self.contract.post(self.number, self.status["seal"], shares, self.by(edge))

    def agreement(self, edges=None, witnesses=None, chunk=0):
        basis = 2 * self.t + 1
        edges = list(range(basis)) if edges is None else edges
        witnesses = list(range(basis, basis + self.e)) if witnesses is None else witnesses
        size = self.contract.CHUNK_BYTES()
        return chunk, edges, [self.shares[k][chunk * size :][:size] for k in edges], witnesses

    def resolve(self, *args, **kwargs):
        return self.contract.resolve(self.number, self.agreement(*args, **kwargs), self.anyone)

    @property
    def records(self):
        logged = self.contract.events.get_sequence(
            self.round["openedBlock"], None, "ManifestRecorded"
        )
        return [(e.args.client, e.args.norm, e.args.manifestHash) for e in logged]

    def filter(self, state=b"", measurements=None, records=None):
        measurements = self.packed if measurements is None else measurements
        records = self.records if records is None else records
        return self.contract.filter(self.number, records, measurements, state, self.anyone)

    def weigh(self):
        return self.filter()

    def abort(self):
        """Lets the deadline pass in a round that has no cohort yet, or no weights."""
        skip(UPLOAD + 2 * RELAY + RESOLVE)
        return self.contract.advance(self.number, self.anyone)

    def vote(self, edge, model=NEXT_MODEL):
        return self.contract.vote(self.number, self.status["weightsHash"], model, self.by(edge))

    def play_to(self, phase):
        """Honest moves from where the round stands. Returns the last transaction."""
        transaction = None
        if self.contract.phase() in (IDLE, COMMITTED, ABORTED):
            transaction = self.open()
        while (now := self.contract.phase()) < phase:
            if now == RECORDING:
                transaction = self.record()
            elif now == ATTESTING:
                transaction = [self.attest(k) for k in range(self.t + self.e + 1)][-1]
                self.deal()
            elif now == RESOLVING:
                for edge in range(2 * self.t + 1 + self.e):
                    self.post(edge)
                transaction = self.resolve()
            elif now == FILTERING:
                transaction = self.weigh()
            else:
                transaction = [self.vote(k) for k in range(self.e + 1)][-1]
        return transaction


class SealedTable(Table):
    """A sealed federation. Its contract never sees a pad or a rule, so any will do for either."""

    create, norm = staticmethod(deploy_sealed), 0

    @property
    def sealed_status(self):
        return {name: builtin(v) for name, v in self.contract.sealedStatus().dict().items()}

    def basis(self):
        """What a vote on the verdict says that it judged: the seal, the memory and the inputs."""
        status, size = self.status, self.contract.CHUNK_BYTES()
        inputs = status["seats"]
        for start in range(0, len(self.packed), size):
            inputs = hash_of(inputs, keccak(self.packed[start : start + size]))
        return status["seal"], self.sealed_status["memoryHash"], inputs

    def judge(self, edge, **verdict):
        vote = self.contract.voteVerdict
        return vote(self.number, *self.basis(), ballot(**verdict), self.by(edge))

    def weigh(self, **verdict):
        return [self.judge(edge, **verdict) for edge in range(self.e + 1)][-1]

    def vote_reset(self, edge):
        return self.contract.voteReset(self.number, self.sealed_status["memoryHash"], self.by(edge))
