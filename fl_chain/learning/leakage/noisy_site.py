"""Limits a site's leakage, by training on noised data only or by noising the update."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from blake3 import blake3
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.learning.examples import DatasetExamples, Examples, read_all
from fl_chain.learning.leakage.accountant import Accountant
from fl_chain.learning.leakage.channel import Channel
from fl_chain.learning.leakage.covariance import MIN_EXAMPLES
from fl_chain.learning.sites import DatasetSite
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model

_FORMAT = 1
_SAMPLED_UPDATES = 2 * MIN_EXAMPLES
MAX_NOISED_PARAMETERS = 1_000_000


@dataclass(frozen=True)
class Budget:
    """Says how much a site may leak: the settings `leakage.*`, with the personalised channel's
    weights loaded.

    `kappa` is the limit for one use of the data, and `total` for all uses. With `fresh`, each round
    noises the data anew; otherwise one noised copy serves every round.
    """

    kappa: float
    channel: str = "natural"
    weights: Tensor | None = None
    fresh: bool = False
    total: float | None = None

    def fit(self, inputs: Tensor) -> Channel:
        """Calibrates the chosen channel to a site's inputs."""
        rows, weights = inputs.flatten(1), self.weights
        if weights is not None:
            try:
                weights = weights.broadcast_to(inputs.shape[1:]).flatten()
            except RuntimeError:
                raise InputError(
                    f"leakage.weights has shape {tuple(weights.shape)}, but an input "
                    f"{tuple(inputs.shape[1:])}"
                ) from None
        return Channel.fit(rows, self.kappa, self.channel == "white", weights)


def as_tensors(examples: Examples) -> tuple[Tensor, Tensor]:
    """Reads all the examples into one tensor of inputs, which must be finite floats, and one of
    targets."""
    batches = list(read_all(examples))
    inputs = [x for x, _ in batches if isinstance(x, Tensor) and x.is_floating_point()]
    if len(inputs) < len(batches):
        raise InputError("leakage.kappa needs each input to be one tensor of real numbers")
    joined = torch.cat(inputs).float()
    if not bool(joined.sum().isfinite()):
        raise InputError("leakage.kappa needs finite inputs")
    return joined, torch.cat([targets for _, targets in batches])


def for_training(noised: Tensor, channel: Channel) -> Tensor:
    """Shrinks noised rows towards their mean, back to the scale of the clean data. That uses
    nothing but the noised rows and two variances."""
    return torch.lerp(noised.mean(0), noised, channel.shrinkage)


class NoisySite:
    """Wraps a site so that its training keeps to a leakage budget. `folder` stores the noised copy
    of the data and the account; without one, they are not stored."""

    def __init__(self, site: DatasetSite, budget: Budget, folder: Path | None) -> None:
        self._site, self._budget, self._folder = site, budget, folder
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.accountant = Accountant(folder and folder / "account.json", budget.total)
        self._noised_copy: Examples | None = None
        if budget.channel != "parameters" and not budget.fresh and len(site.examples):
            self._noised_copy = self._only_copy()

    def train(self, model: Model, number: int) -> Floats:
        if len(self._site.examples) == 0:
            return self._site.train(model, number)
        if self._budget.channel == "parameters":
            return self._noised_update(model, number)
        examples = self._noised_copy
        if examples is None:
            examples = _examples(self._new_copy(*self._calibrated))
        return replace(self._site, examples=examples).train(model, number)

    @cached_property
    def _calibrated(self) -> tuple[Tensor, Tensor, Channel]:
        inputs, targets = as_tensors(self._site.examples)
        return inputs, targets, self._budget.fit(inputs)

    def _new_copy(self, inputs: Tensor, targets: Tensor, channel: Channel) -> dict[str, Tensor]:
        """Charges the account, and makes a noised copy of the data."""
        self.accountant.charge(self._budget.kappa)
        noised = for_training(channel.noised(inputs.flatten(1)), channel)
        return {"inputs": noised.view(inputs.shape), "targets": targets}

    def _only_copy(self) -> Examples:
        """Returns the one noised copy that every round trains on: the stored one, if there is one.
        A change of the settings or the data is refused, as a second copy would leak more."""
        budget, path = self._budget, self._folder and self._folder / "noised.safetensors"
        metadata: dict[str, object] = {
            "format": _FORMAT,
            "kappa": budget.kappa,
            "channel": budget.channel,
        }
        metadata["weights"] = None if budget.weights is None else _digest(budget.weights)
        inputs, targets = as_tensors(self._site.examples)
        # A dataset that is read on demand may give other inputs each time, as with augmentation.
        dataset = self._site.examples.dataset
        in_memory = isinstance(getattr(dataset, "dataset", dataset), TensorDataset)
        metadata["data"] = path and _digest(targets) + _digest(inputs if in_memory else targets)
        if path and path.exists():
            with safetensors.safe_open(path, "pt") as file:
                stored = json.loads(file.metadata()["fl_chain"])
                if changed := [name for name in metadata if stored.get(name) != metadata[name]]:
                    raise InputError(
                        f"{path} was noised with another {changed[0]}, and a second copy would add "
                        f"to the {self.accountant.spent:g} nats let out so far: delete it to accept"
                    )
                return _examples({name: file.get_tensor(name) for name in ("inputs", "targets")})
        copy = self._new_copy(inputs, targets, budget.fit(inputs))
        if path:
            write_durably(
                path, safetensors.torch.save(copy, {"fl_chain": json.dumps(metadata)}), private=True
            )
        return _examples(copy)

    def _noised_update(self, model: Model, number: int) -> Floats:
        """Trains on the clean data and noises the update. The update's covariance is estimated by
        training on resamples of the data."""
        if model.dimension > MAX_NOISED_PARAMETERS:
            raise InputError(f"leakage.channel=parameters is for at most {MAX_NOISED_PARAMETERS:,}")
        self.accountant.charge(self._budget.kappa)
        site, count = self._site, len(self._site.examples)
        resamples = (
            site.learner.examples(
                Subset(site.examples.dataset, torch.randint(count, (count,)).tolist()), "its data"
            )
            for _ in range(_SAMPLED_UPDATES)
        )
        updates = np.array(
            [replace(site, examples=data).train(model, number) for data in resamples]
        )
        channel = Channel.fit(torch.from_numpy(updates).float(), self._budget.kappa, white=False)
        update = torch.from_numpy(site.train(model, number)).float()
        return channel.noised(update[None])[0].double().numpy()


def _examples(copy: dict[str, Tensor]) -> Examples:
    return DatasetExamples(TensorDataset(copy["inputs"], copy["targets"]), "its noised data")


def _digest(tensor: Tensor) -> str:
    return blake3(tensor.flatten().view(torch.uint8).numpy().data).hexdigest(16)
