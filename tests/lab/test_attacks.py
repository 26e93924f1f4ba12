import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fl_chain.lab import fang
from fl_chain.lab.catalogue import ATTACKS, DEFENCES
from fl_chain.lab.defence import Context
from fl_chain.lab.geometry import lengths, squared_distances, unit
from fl_chain.lab.poison import BACKDOOR, FLIP_LABELS, Poisoned
from fl_chain.lab.view import View
from fl_chain.learning.examples import DatasetExamples


@pytest.fixture
def view_of(rng):
    centre = rng.standard_normal(200)
    honest, own = centre + 2 * rng.standard_normal((2, 14, 200))

    def view(rule="spectral", known=honest):
        attack_rng = np.random.default_rng(0)
        return View(
            known, 6, centre[::-1], lambda _: own[:6], DEFENCES[rule], Context(6), attack_rng
        )

    return view


def aggregate(view, attack):
    return view.defence(np.vstack([view.honest, ATTACKS[attack](view)]), view.context)


def test_fangs_krum_attack_gives_the_check_values():
    benign = np.array([(3, -1), (-2, 3), (4, 2), (1, 4), (-3, -2), (2, -4), (1, 2)], float)
    assert fang.krum_bound(benign, 2) == pytest.approx(6.242556, abs=1e-6)
    assert fang.krum_strength(benign, np.ones(2), 2, False) == (
        pytest.approx(1.560639, abs=1e-6),
        True,
    )


@pytest.mark.parametrize("rule", ["krum", "krum-plain"])
def test_krum_falls_for_fangs_attack(view_of, rule):
    view = view_of(rule)
    result = aggregate(view, "fang-krum")
    assert result.weight_fractions[14:].sum() == 1
    assert (np.sign(result.update) == -np.sign(view.mean)).all()


def test_fangs_trim_attack_lies_within_a_factor_of_2_beyond_the_honest_models(view_of):
    view = view_of("median")
    honest, hostile = view.model + view.honest, view.model + ATTACKS["fang-trim"](view)
    extreme = np.where(view.mean > 0, honest.min(axis=0), honest.max(axis=0))
    assert ((hostile - extreme) * view.mean <= 0).all()
    assert ((hostile / extreme >= 0.5) & (hostile / extreme <= 2)).all()


@pytest.mark.parametrize("attack", ["fang-krum-partial", "fang-trim-partial"])
def test_partial_knowledge_reads_no_honest_update(view_of, attack):
    blind = view_of(known=np.empty((0, 200)))
    hostile, own = ATTACKS[attack](blind), blind.train(None)
    assert (hostile == ATTACKS[attack](view_of())).all()
    assert (hostile @ own.mean(axis=0) < 0).all()


@pytest.mark.parametrize(("attack", "total"), [("min-max", np.max), ("min-sum", np.sum)])
def test_min_max_and_min_sum_go_exactly_to_their_limit(view_of, attack, total):
    view = view_of()
    reach = total(lengths(view.honest - ATTACKS[attack](view)[0]) ** 2)
    assert reach == pytest.approx(total(squared_distances(view.honest), axis=1).max())


@pytest.mark.parametrize("rule", ["spectral", "multi-krum", "trimmed-mean"])
def test_a_search_does_at_least_the_harm_of_its_fixed_form(view_of, rule):
    view = view_of(rule)
    for fixed, aim in (("ipm", -view.mean), ("alie", -view.deviation)):
        searched = aggregate(view, f"adaptive-{fixed}").update
        assert unit(aim) @ (searched - aggregate(view, fixed).update) > -0.01


def test_disguise_holds_spectral_back_more_than_any_other_search(view_of):
    view = view_of()
    searches = ["adaptive-ipm", "pull-back", "against-mean", "tiny-norm", "disguise"]
    assert (
        min(searches, key=lambda attack: aggregate(view, attack).update @ view.mean) == "disguise"
    )


def test_poison_changes_its_share_of_the_examples_and_not_the_dataset():
    data = TensorDataset(torch.zeros(8, 1, 6, 6), torch.full((8,), 3))
    examples, everyone = DatasetExamples(data, "the data"), torch.arange(8)
    assert Poisoned(examples, FLIP_LABELS, 10).batch(everyone)[1].tolist() == [6] * 8
    inputs, labels = Poisoned(examples, BACKDOOR, 10).batch(everyone)
    assert (labels.tolist(), inputs.sum((1, 2, 3)).tolist()) == ([3, 0] * 4, [0, 16] * 4)
    assert not data.tensors[0].any()
