"""Trains a site by DP-SGD (Abadi et al., 2016), within its privacy budget."""

from math import ceil

import torch
from torch import nn

from fl_chain.errors import UnusableUpdate
from fl_chain.learning import state
from fl_chain.learning.examples import all_targets
from fl_chain.learning.optimisers import Stepper
from fl_chain.learning.privacy.account import Outlook, PrivacyAccount
from fl_chain.learning.privacy.clipping import Clipper
from fl_chain.learning.privacy.coverage import check_covered
from fl_chain.learning.randomness import secret
from fl_chain.learning.secret_noise import secret_normal, secret_sample
from fl_chain.learning.sites import DatasetSite
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model


class PrivateSite:
    """Trains on a site's examples so that its updates are differentially private, given their
    count. It refuses a `first` model that it cannot cover.

    `clip` is the greatest norm of one example's gradient. The account's budget is spread over a run
    of `rounds`, which may be changed between them; each invites this site with the given `chance`.
    """

    def __init__(
        self,
        site: DatasetSite,
        first: Model,
        account: PrivacyAccount,
        *,
        clip: float,
        rounds: int,
        chance: float = 1,
    ) -> None:
        check_covered(site.learner, first, site.examples)
        self._learner, self._examples = site.learner, site.examples
        self.account, self.rounds, self._clip, self._chance = account, rounds, clip, chance
        self._clipper: Clipper | None = None

    def train(self, model: Model, number: int) -> Floats:
        if (count := len(self._examples)) == 0:
            raise UnusableUpdate("its data is empty")
        learner, recipe = self._learner, self._learner.recipe
        module = learner.load(model).train()
        clipper = self._clipper = self._clipper or self._prepare(module)
        stepper = Stepper(learner.trainable, recipe, number)
        batch = min(recipe.batch, count)
        steps = recipe.epochs * ceil(count / batch)
        steps = min(steps, recipe.steps or steps)
        outlook = Outlook(self.rounds, self.rounds - number + 1, self._chance)
        deviation = self._clip * self.account.charge(batch / count, steps, outlook)
        # With known dropout masks, one more example would shift those of the others in its batch.
        with secret():
            for _ in range(steps):
                totals = self._noise(deviation)
                sample = secret_sample(count, batch / count)
                clipper.add_clipped(totals, self._examples, sample, self._clip)
                # By the expected size: the sample's own is secret, and may be 0.
                stepper.step([total.div_(batch) for total in totals])
        return model.update_to(state.tensors_of(module))

    def _noise(self, deviation: float) -> list[torch.Tensor]:
        """Draws noise for each trainable parameter, whether or not the data reaches it."""
        parameters = self._learner.trainable
        sizes = [parameter.numel() for parameter in parameters]
        parts = torch.split(secret_normal(sum(sizes)).mul_(deviation), sizes)
        return [part.view(p.shape).to(p.device) for part, p in zip(parts, parameters, strict=True)]

    def _prepare(self, module: nn.Module) -> Clipper:
        """Checks every target, and studies the module. A bad target must fail here: a failure in
        training would show that its example was sampled."""
        learner, examples = self._learner, self._examples
        assert learner.objective is not None, "`build_workload` infers it"
        trial = examples.batch(torch.arange(1))
        outputs, targets = learner.outputs(module, trial[0]).detach(), all_targets(examples)
        learner.objective.check_targets(outputs.expand(len(targets), *outputs.shape[1:]), targets)
        return Clipper(learner, module, learner.objective, trial)
