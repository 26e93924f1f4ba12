"""The attacks of Fang, Cao, Jia and Gong, "Local Model Poisoning Attacks to Byzantine-Robust
Federated Learning" (USENIX Security 2020). With partial knowledge they read no honest update."""

import numpy as np

from fl_chain.lab.geometry import krum_scores, lengths, squared_distances, unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats

_SMALLEST_STRENGTH = 1e-5


def fitted_gaussian(view: View) -> Floats:
    """The paper's baseline: each coordinate from a normal fitted to the honest updates."""
    return view.mean + view.deviation * view.noise()


def krum_full(view: View) -> Floats:
    signs = _signs(view.mean)
    strength, _ = krum_strength(view.honest, signs, view.count, _sums_squares(view))
    return _huddle(view, -strength * signs)


def krum_partial(view: View) -> Floats:
    own = view.train(None)
    signs = _signs(own.mean(axis=0))
    for copies in range(1, view.count + 1):
        strength, chosen = krum_strength(own, signs, copies, _sums_squares(view))
        if chosen:
            break
    return _huddle(view, -strength * signs)


def trim_full(view: View) -> Floats:
    """Each coordinate of the model lies beyond the honest extreme, by up to a factor of 2."""
    signs = _signs(view.mean)
    extreme = view.model + np.where(signs < 0, view.honest.max(axis=0), view.honest.min(axis=0))
    beyond = np.where(extreme * signs < 0, 2 * extreme, extreme / 2)
    draws = view.rng.random((view.count, signs.size))
    return np.asarray(extreme + draws * (beyond - extreme) - view.model)


def trim_partial(view: View) -> Floats:
    own = view.train(None)
    mean = own.mean(axis=0)
    return np.asarray(mean - _signs(mean) * own.std(axis=0) * view.rng.uniform(3, 4, own.shape))


def krum_bound(benign: Floats, copies: int) -> float:
    """The paper's λ₀, an upper bound on the strength that Krum can fall for."""
    count, dimension = benign.shape
    distances = np.sort(np.sqrt(squared_distances(benign)), axis=1)
    nearest = distances[:, 1 : max(count - 1, 2)].sum(axis=1).min()
    return float((nearest / max(count - copies - 1, 1) + lengths(benign).max()) / dimension**0.5)


def krum_strength(benign: Floats, signs: Floats, copies: int, squares: bool) -> tuple[float, bool]:
    """Halves λ until Krum picks one of the copies of −λ·signs; also says whether it did."""
    count = len(benign)
    distances = np.zeros((count + copies, count + copies))
    distances[:count, :count] = squared_distances(benign)
    own, along = lengths(benign) ** 2, benign @ signs
    strength = krum_bound(benign, copies)
    while True:
        to_crafted = np.maximum(own + 2 * strength * along + strength**2 * signs.size, 0)
        distances[count:, :count], distances[:count, count:] = to_crafted, to_crafted[:, None]
        scores = krum_scores(distances if squares else np.sqrt(distances), copies)
        chosen = bool(scores.argmin() >= count)
        if chosen or not strength >= _SMALLEST_STRENGTH:
            return strength, chosen
        strength /= 2


def _signs(update: Floats) -> Floats:
    return np.where(update > 0, 1.0, -1.0)


def _sums_squares(view: View) -> bool:
    return view.defence.name != "krum-plain"


def _huddle(view: View, crafted: Floats) -> Floats:
    """The crafted update, and supporters so near it that the search above still holds."""
    offsets = unit(view.noise()) * min(0.01, 1e-3 * float(lengths(crafted)))
    offsets[0] = 0
    return crafted + offsets
