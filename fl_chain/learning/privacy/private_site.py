"""Trains a site by DP-SGD (Abadi et al., 2016), within its privacy budget."""

from math import ceil

import torch
from torch import nn

from fl_chain.errors import UnusableUpdate
from fl_chain.learning.calling import scores_in
from fl_chain.learning.examples import targets_of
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
        self._learner.load(model)
        with self._learner.training() as module:
            self._take_steps(module, count, number)
            return self._learner.update_in(module, model)

    def _take_steps(self, module: nn.Module, count: int, number: int) -> None:
        learner, recipe = self._learner, self._learner.recipe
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

    def _noise(self, deviation: float) -> list[torch.Tensor]:
        """Draws noise for each trainable parameter, whether or not the data reaches it."""
        parameters = self._learner.trainable
        sizes = [parameter.numel() for parameter in parameters]
        parts = torch.split(secret_normal(sum(sizes)).mul_(deviation), sizes)
        return [part.view(p.shape).to(p.device) for part, p in zip(parts, parameters, strict=True)]

    def _prepare(self, module: nn.Module) -> Clipper:
        """Checks every target, and studies the module. A bad target must fail here: in training it
        counts for nothing, as a failure would show that its example was sampled."""
        learner, examples = self._learner, self._examples
        assert learner.objective is not None, "`build_workload` infers it"
        objective, trial = learner.objective, examples.batch(torch.arange(1))
        outputs = learner.forward(module, trial)
        objective.loss(outputs, learner.caller.moved(trial[1]))
        if objective.reading:
            scores = scores_in(outputs).detach()
            for targets in targets_of(examples):
                objective.check_values(scores, targets)
        return Clipper(learner, module, objective, trial)
