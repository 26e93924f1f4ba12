"""The attacks of Fang, Cao, Jia and Gong, "Local Model Poisoning Attacks to Byzantine-Robust
Federated Learning" (USENIX Security 2020). With partial knowledge they read no honest update."""

import numpy as np

from fl_chain.lab.geometry import krum_scores, lengths, squared_distances, unit
from fl_chain.lab.view import View
from fl_chain.protocol.encoding import Floats

_SMALLEST_STRENGTH = 1e-5


def fitted_gaussian(view: View) -> Floats:
    """Draws each coordinate from a normal fitted to the honest updates: the paper's baseline."""
    return view.mean + view.deviation * view.noise()


def krum_full(view: View) -> Floats:
    """Attacks Krum with full knowledge: it opposes the sign of the honest mean in every coordinate,
    as strongly as Krum will still pick."""
    signs = _signs(view.mean)
    strength, _ = krum_strength(view.honest, signs, view.count, _sums_squares(view))
    return _with_supporters(view, -strength * signs)


def krum_partial(view: View) -> Floats:
    """Attacks Krum with partial knowledge: the attackers' own updates stand in for the honest
    ones."""
    own = view.train(None)
    signs = _signs(own.mean(axis=0))
    for copies in range(1, view.count + 1):
        strength, chosen = krum_strength(own, signs, copies, _sums_squares(view))
        if chosen:
            break
    return _with_supporters(view, -strength * signs)


def trim_full(view: View) -> Floats:
    """Attacks the trimmed mean and the median with full knowledge: it puts each coordinate of the
    model beyond the honest extreme, by up to a factor of 2."""
    signs = _signs(view.mean)
    extreme = view.model + np.where(signs < 0, view.honest.max(axis=0), view.honest.min(axis=0))
    beyond = np.where(extreme * signs < 0, 2 * extreme, extreme / 2)
    draws = view.rng.random((view.count, signs.size))
    return np.asarray(extreme + draws * (beyond - extreme) - view.model)


def trim_partial(view: View) -> Floats:
    """Attacks the trimmed mean and the median with partial knowledge: each coordinate lies 3 to 4
    deviations from the mean of the attackers' own updates, against its sign."""
    own = view.train(None)
    mean = own.mean(axis=0)
    return np.asarray(mean - _signs(mean) * own.std(axis=0) * view.rng.uniform(3, 4, own.shape))


def krum_bound(benign: Floats, copies: int) -> float:
    """Returns the paper's λ₀, an upper bound on the strength of an attack that Krum still picks."""
    count, dimension = benign.shape
    distances = np.sort(np.sqrt(squared_distances(benign)), axis=1)
    nearest = distances[:, 1 : max(count - 1, 2)].sum(axis=1).min()
    return float((nearest / max(count - copies - 1, 1) + lengths(benign).max()) / dimension**0.5)


def krum_strength(benign: Floats, signs: Floats, copies: int, squares: bool) -> tuple[float, bool]:
    """Halves the strength λ until Krum picks one of the copies of −λ·signs, or λ is negligible.
    Returns λ, and whether Krum picked a copy. With `squares`, Krum sums squared distances."""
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


def _with_supporters(view: View, crafted: Floats) -> Floats:
    """Returns the crafted update for one attacker, and for the others near-copies, so close that
    the result of `krum_strength` still holds."""
    offsets = unit(view.noise()) * min(0.01, 1e-3 * float(lengths(crafted)))
    offsets[0] = 0
    return crafted + offsets
