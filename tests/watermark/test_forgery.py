"""A claimant who is an enrolled client, and chooses everything but the suspect, proves nothing."""

import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from eth_hash.auto import keccak

from fl_chain import InputError, LocalFederation, RoundFailed
from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.deployed import create
from fl_chain.chain.watermarks import Binding, Mark, WatermarksContract
from fl_chain.errors import FalseClaim, Reverted
from fl_chain.protocol.identity import Identity, hash_words
from fl_chain.watermark import merkle
from fl_chain.watermark.claim import Claim, check_claim, make_claim
from fl_chain.watermark.key import Key, labels_of, leaves_of
from fl_chain.watermark.revealed import Triggers
from fl_chain.watermark.triggers import Form
from fl_chain.watermark.verification import verify
from fl_chain.watermark.version1 import Version1Key, Version1Triggers

FORM = Form((40,), "specks")
WEIGHTS = torch.randn(40, 10, generator=torch.Generator().manual_seed(0))


def unmarked(inputs):
    return inputs.flatten(1) @ WEIGHTS


def answers(inputs):
    return unmarked(torch.from_numpy(inputs)).argmax(1).tolist()


def taught(*marks):
    """A model that was trained until it gives these keys' triggers their labels."""
    pairs = (zip(key.inputs, key.labels(bound.model_hash), strict=True) for key, bound in marks)
    table = {x.tobytes(): label for pair in pairs for x, label in pair}
    return lambda inputs: [table.get(x.numpy().tobytes(), 0) for x in inputs]


class Court:
    """A federation's marks, with client 0 as the claimant."""

    def __init__(self, federation, version):
        self.federation, self.marks = federation, WatermarksContract(federation.contract)
        self.clients = federation.parties.clients
        self.claimant = self.clients[0].address
        for client in (0, 1):
            development.fund(federation.node, self.clients[client].address)
        if version == 1:
            old = self.marks.artifact = Artifact("Watermarks", SHIPPED / "v1")
            self.marks.address = create(
                federation.node, self.clients[0], old, federation.contract.address
            )
            self.marks.is_of_version_1 = True

    def register(self, root, triggers, client=0):
        self.marks.register(self.clients[client], client, root, triggers, 10)
        return self.marks.find(self.clients[client].address, root)

    def play(self):
        result = self.federation.aggregate(1 + np.random.default_rng(0).normal(size=(6, 10)))
        return Binding(result.round, bytes.fromhex(result.model_hash))

    def finding(self, claim, suspect=unmarked):
        return check_claim(claim, self.marks, lambda *_: suspect)[1]

    def refuses(self, claim, why="are not those of mark", error="WrongReveal"):
        """Both the checker and the contract do."""
        with pytest.raises(FalseClaim, match=why):
            self.finding(claim)
        with pytest.raises(Reverted, match=error):
            self.marks.labels(claim.mark, claim.binding, claim.triggers.reveal)


@pytest.fixture(scope="module")
def federation():
    with LocalFederation(clients=6) as federation:
        yield federation


@pytest.fixture(scope="module")
def court(federation):
    return Court(federation, 2)


@pytest.fixture
def old_court(federation):
    return Court(federation, 1)


def key_of(court, rng, triggers=60, kind=Key):
    return kind(court.claimant, FORM.shape, 10, triggers, secret=rng.bytes(32))


def test_a_secret_gives_the_same_key_for_ever():
    forms = [((1, 8, 8), "specks"), ((3, 8, 8), "squares"), ((6,), "specks")]
    old = [Version1Key(b"\x01" * 20, shape, 10, 5, name, bytes(32)) for shape, name in forms]
    assert [key.root.hex()[:16] for key in old] == [
        "55aa8a1f58521a7d",
        "61f9a1dd54fe0f6e",
        "1f8755569ded23bd",
    ]
    forms += [((2, 7, 8), "checks"), ((2, 7, 8), "signed-checks")]
    new = [Key(b"\x01" * 20, shape, 10, 5, name, bytes(32)) for shape, name in forms]
    assert [keccak(key.root + key.inputs.tobytes()).hex()[:8] for key in new] == [
        "4a4659bd",
        "677ff91d",
        "1df84696",
        "41466b40",
        "2b0e2f38",
    ]


def test_only_an_enrolled_client_registers(rng):
    with LocalFederation(clients=7) as federation:
        court, stranger = Court(federation, 2), Identity()
        development.fund(federation.node, stranger.address)
        for sender, client in ((stranger, 0), (stranger, 7), (court.clients[1], 0)):
            with pytest.raises(Reverted, match="NotTheClient"):
                court.marks.register(sender, client, rng.bytes(32), 25, 10)
        for triggers, classes in ((0, 10), (1025, 10), (25, 1)):
            with pytest.raises(Reverted, match="BadMark"):
                court.marks.register(court.clients[0], 0, rng.bytes(32), triggers, classes)
        court.register(rng.bytes(32), 25)
        roster = federation.contract.registry
        members = roster.membership()
        staying = {id_: client for id_, client in members.clients.items() if id_ != 0}
        roster.amend(federation.parties.owner, replace(members, clients=staying))
        with pytest.raises(Reverted, match="NotTheClient"):
            court.register(rng.bytes(32), 25)


def test_the_contract_and_the_checker_agree_on_any_sequence_of_triggers(court, rng):
    key = key_of(court, rng, 1000)
    mark, binding = court.register(key.root, 1000), court.play()
    labels, drawn = key.labels(binding.model_hash), rng.choice(1001, (4, 2), replace=False)
    for first, end in [
        (0, 1000),
        (999, 1000),
        *combinations(range(5), 2),
        *np.sort(drawn).tolist(),
    ]:
        triggers = Triggers.of(key, first, end - first)
        assert triggers.labels(mark, binding.model_hash) == labels[first:end]
        assert court.marks.labels(mark.id, binding, triggers.reveal) == labels[first:end]
    Claim(mark.id, binding, Triggers.of(key, 0, 1000)).publish(court.marks, court.clients[1])
    assert court.federation.node.sent[-1].receipt["logs"]


def test_no_part_of_a_claim_can_be_changed(court, rng):
    key, other = key_of(court, rng), rng.bytes(32)
    mark, copied = court.register(key.root, 60), court.register(key.root, 60, client=1)
    true = Triggers.of(key, 5, 50)
    claim = Claim(mark.id, court.play(), true)
    assert court.finding(claim, taught((key, claim.binding))).verified
    court.refuses(replace(claim, mark=copied.id))
    court.refuses(replace(claim, mark=10**6), "no mark", "UnknownMark")
    for change in (
        {"first": 7},
        {"first": 5 + 1024},
        {"form": Form((1, 40), "specks")},
        {"form": Form((40,), "squares")},
        {"seeds": true.seeds[::-1]},
        {"seeds": true.seeds[:-2]},
        {"seeds": []},
        {"proof": true.proof[:-1]},
        {"proof": [*true.proof, other]},
        {"proof": [other, *true.proof[1:]]},
    ):
        court.refuses(replace(claim, triggers=replace(true, **change)))


def test_a_root_with_many_leaves_for_each_index_opens_only_one(court, rng):
    seeds = [[rng.bytes(32) for _ in range(40)] for _ in range(25)]
    leaves = [leaves_of(court.claimant, FORM.hash, 0, copy) for copy in zip(*seeds, strict=True)]
    levels = merkle.levels_of([leaf for copy in leaves for leaf in copy])
    mark, binding = court.register(levels[-1][0], 1000), court.play()

    def claim(copy):
        proof = merkle.proof_of(levels, 25 * copy, 25)
        return Claim(mark.id, binding, Triggers(FORM, 0, [row[copy] for row in seeds], proof))

    assert court.finding(claim(0)).p_value == 1
    for copy in (1, 2, 32, 39):
        court.refuses(claim(copy))
        court.refuses(replace(claim(copy), triggers=replace(claim(copy).triggers, first=25 * copy)))


def test_triggers_beyond_the_registered_count_do_not_open(court, rng):
    key = key_of(court, rng)
    court.refuses(Claim(court.register(key.root, 30).id, court.play(), Triggers.of(key, 0, 31)))


def test_equal_seeds_and_so_equal_inputs_get_independent_labels(court, rng):
    seeds = [seed for _ in range(20) for seed in [rng.bytes(32)] * 50]
    levels = merkle.levels_of(leaves_of(court.claimant, FORM.hash, 0, seeds))
    mark, binding = court.register(levels[-1][0], 1000), court.play()
    for first in range(0, 1000, 50):
        triggers = Triggers(FORM, first, seeds[first:][:50], merkle.proof_of(levels, first, 50))
        found = court.finding(Claim(mark.id, binding, triggers))
        assert (found.hits < 20, found.p_value) == (True, 1)


def test_a_claimant_who_knows_the_models_hash_beforehand_cannot_fit_its_triggers(rng):
    """It runs the whole federation, say. Each trigger that it fits draws all labels anew."""
    key, known = Key(bytes(20), FORM.shape, 10, 40, secret=rng.bytes(32)), rng.bytes(32)
    seeds = list(key.seeds)

    def hits():
        root = merkle.levels_of(leaves_of(key.owner, FORM.hash, 0, seeds))[-1][0]
        return np.equal(labels_of(root, 40, 10, known, 0, seeds), answers(FORM.triggers(seeds)))

    for index in range(15):
        while not hits()[index]:
            seeds[index] = rng.bytes(32)
    assert hits()[:14].sum() < 7


def test_a_mark_that_is_registered_otherwise_gets_other_labels(rng):
    """Or a chain's maker could see the labels first, and then state a count that costs less."""
    root, known, seeds = rng.bytes(32), rng.bytes(32), [rng.bytes(32)] * 100
    usual = np.array(labels_of(root, 200, 10, known, 0, seeds))
    for triggers, classes in ((100, 10), (200, 20)):
        other = np.array(labels_of(root, triggers, classes, known, 0, seeds))
        assert (other % 10 == usual).sum() < 25


def test_only_the_first_model_after_the_registration_fixes_the_labels(court, rng):
    federation, key, earlier = court.federation, key_of(court, rng), court.play()
    federation.begin(rng.normal(size=(6, 10)))
    mark = court.register(key.root, 60)
    under_way = Binding(earlier.round + 1, bytes.fromhex(federation.finish().model_hash))
    with pytest.raises(InputError, match="no model has been committed since"):
        court.marks.bound(key.owner, key.root)
    with pytest.raises(RoundFailed):
        federation.aggregate([np.ones(10)] + [None] * 5)
    binding, later = court.play(), court.play()
    suspect, whole = taught((key, binding)), Triggers.of(key, 0, 60)
    assert make_claim(key, court.marks, suspect).binding == binding
    for wrong in (earlier, under_way, later, replace(binding, model_hash=later.model_hash)):
        court.refuses(Claim(mark.id, wrong, whole), "not the first", "WrongBinding")

    # The p-value counts the mark's number, the aborted round, the sequence and what is unrecorded.
    own = verify(suspect, key, binding.model_hash).p_value
    tries = (mark.id + 1) * (mark.id + 2) * (2 * 3) * (2 * 60) * 2**24
    assert court.finding(Claim(mark.id, binding, whole), suspect).p_value / own == pytest.approx(
        tries
    )


def test_the_weights_of_all_sequences_of_triggers_add_up_to_at_most_one(rng):
    key = Key(bytes(20), FORM.shape, 10, 20)
    mark = Mark(0, key.owner, 0, 20, 0, 10, key.root)
    every = [Triggers.of(key, first, end - first) for first, end in combinations(range(21), 2)]
    assert sum(2**24 / triggers.choices(mark) for triggers in every) == pytest.approx(1)


def test_a_claim_reveals_few_triggers_and_the_next_one_others(court, rng):
    key = key_of(court, rng, 100)
    court.register(key.root, 100)
    suspect = taught((key, court.play()))
    one = make_claim(key, court.marks, suspect)
    two = make_claim(key, court.marks, suspect, len(one.triggers))
    assert len(one.triggers) + len(two.triggers) < 70
    assert not set(one.triggers.seeds) & set(two.triggers.seeds)
    assert [court.finding(claim, suspect).verified for claim in (one, two)] == [True, True]
    with pytest.raises(InputError, match="does not bear the claim out"):
        make_claim(key, court.marks, unmarked)
    with pytest.raises(InputError, match="only 100 triggers"):
        make_claim(key, court.marks, suspect, 100)


def old_tree(owner, entries):
    """Version 1's tree over any (index, input, salt). Returns its root, and each entry's proof."""
    leaves = [hash_words(owner, i, keccak(x.tobytes()), salt) for i, x, salt in entries]
    heap = [b""] * (len(leaves) - 1) + leaves
    for place in reversed(range(len(leaves) - 1)):
        heap[place] = keccak(b"".join(sorted(heap[2 * place + 1 : 2 * place + 3])))

    def proof(place):
        return (
            [heap[place + 1 if place % 2 else place - 1], *proof((place - 1) // 2)] if place else []
        )

    return heap[0], [proof(len(leaves) - 1 + n) for n in range(len(leaves))]


def old_label(salt, binding):
    return int.from_bytes(hash_words(salt, binding.model_hash), "big") % 10


@pytest.mark.parametrize("spares", [40, 128])
def test_in_version_1_spare_salts_count_against_a_claim(old_court, rng, spares):
    inputs = key_of(old_court, rng, 25).inputs
    entries = [(i, inputs[i], rng.bytes(32)) for i in range(25) for _ in range(spares)]
    root, proofs = old_tree(old_court.claimant, entries)
    mark, binding = old_court.register(root, 25), old_court.play()
    chosen = [
        max(
            range(i * spares, (i + 1) * spares),
            key=lambda n: old_label(entries[n][2], binding) == y,
        )
        for i, y in enumerate(answers(inputs))
    ]
    triggers = Version1Triggers(
        0, inputs, [entries[n][2] for n in chosen], [proofs[n] for n in chosen]
    )
    claim = Claim(mark.id, binding, triggers)
    claim.publish(old_court.marks, old_court.clients[0])  # the old contract takes it
    if spares == 128:
        with pytest.raises(FalseClaim, match="is not one of mark"):
            old_court.finding(claim)
    else:
        assert (old_court.finding(claim).hits > 20, old_court.finding(claim).p_value) == (True, 1)


def test_in_version_1_a_repeated_salt_is_refused(old_court, rng):
    inputs, salt = key_of(old_court, rng, 1).inputs[[0] * 25], rng.bytes(32)
    root, proofs = old_tree(old_court.claimant, [(i, inputs[i], salt) for i in range(25)])
    mark, triggers = old_court.register(root, 25), Version1Triggers(0, inputs, [salt] * 25, proofs)
    with pytest.raises(FalseClaim, match="repeats a salt"):
        old_court.finding(Claim(mark.id, old_court.play(), triggers))


def test_in_version_1_the_weights_of_all_sets_of_leaves_add_up_to_at_most_one(rng):
    """Every leaf of this tree could stand at every index, as far as the weights know."""
    key = Version1Key(bytes(20), (4,), 10, 9, secret=rng.bytes(32))
    mark, leaves = Mark(0, key.owner, 0, 9, 0, 10, key.root), key._heap[8:]
    total = 0
    for subset in (s for size in range(1, 10) for s in combinations(range(9), size)):

        class Chosen(Version1Triggers):
            def _leaves(self, _, subset=subset):
                return [leaves[n] for n in subset]

        total += 2 / Chosen(0, key.inputs, [], [key.path(n) for n in subset]).choices(mark)
    assert 0.4 < total <= 1


def test_in_version_1_the_choice_of_a_shape_counts(rng):
    key = Version1Key(bytes(20), (36,), 10, 3, secret=rng.bytes(32))
    mark, whole = Mark(0, key.owner, 0, 3, 0, 10, key.root), Version1Triggers.of(key, 0, 3)
    sides = [n for n in range(1, 37) if 36 % n == 0]
    shapes = [(a, b, 36 // a // b) for a in sides for b in sides if 36 % (a * b) == 0]
    reshaped = [replace(whole, inputs=key.inputs.reshape(3, *shape)) for shape in shapes]
    assert sum(3 / one.choices(mark) for one in reshaped) == pytest.approx(1 / 8)


def test_an_old_contract_holds_old_and_new_keys_and_a_new_one_no_old_claim(court, old_court, rng):
    old, new = key_of(court, rng, 25, Version1Key), key_of(court, rng)
    for key in (old, new):
        old_court.register(key.root, key.triggers)
    mark, binding = court.register(old.root, 25), court.play()
    both = taught((old, binding), (new, binding))
    claims = [make_claim(key, old_court.marks, both) for key in (old, new)]
    assert [old_court.finding(claim, both).verified for claim in claims] == [True, True]
    with pytest.raises(InputError, match="holds without being published"):
        claims[1].publish(old_court.marks, court.clients[0])
    with pytest.raises(FalseClaim, match="format of version 1"):
        court.finding(replace(claims[0], mark=mark.id), both)


@pytest.mark.parametrize(
    "change",
    [{"shape": [10**5] * 3}, {"shape": [1] * 100}, {"seeds": []}, {"first": -1}, {"format": 3}],
)
def test_a_claim_that_is_too_large_or_malformed_is_not_read(change, tmp_path):
    claim = Claim(0, Binding(1, bytes(32)), Triggers.of(Key(bytes(20), (4,), 2, 3), 0, 3))
    (path := tmp_path / "claim.json").write_text(claim.dumps())
    assert Claim.load(path) == claim
    path.write_text(json.dumps(json.loads(claim.dumps()) | change))
    with pytest.raises(InputError, match="as a claim"):
        Claim.load(path)
