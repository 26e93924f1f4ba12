"""Packs a learner's module as the first model, and says what training it will do."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.as_built import REMEDY, AsBuilt
from fl_chain.learning.batches import tensors_in
from fl_chain.learning.calling import find_scores
from fl_chain.learning.choosing import repeats_inputs
from fl_chain.learning.examples import Examples
from fl_chain.learning.learner import Learner
from fl_chain.learning.modes import outermost
from fl_chain.learning.objective import is_torchs
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Layout, Model

_MOST_NAMED = 8
# How far a trial moves the weights, to see which buffers follow them.
_NUDGE = 0.01


@dataclass(frozen=True)
class FirstModel:
    """A first `model`, with `notes` on how it will be trained and `warnings` of likely faults.

    `plain_layout` is its layout by version 1's rules, which know nothing of objectives, modes or
    bases. Its runs and federations know their first model by its hash under that layout, unless the
    module `starts_from_data`: then version 1 packed other weights.
    """

    model: Model
    plain_layout: Layout
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    starts_from_data: bool = False


def pack_first_model(
    learner: Learner,
    examples: Examples | None,
    own_loop: bool = False,
    built: AsBuilt | None = None,
) -> FirstModel:
    """Packs the module's weights as they were `built`, or else as they are, after a trial on
    `examples` if there are any. With an `own_loop`, such as a Flower client's, no trial shows what
    training does."""
    built, warnings = built or AsBuilt(learner.module), []
    written = built.restore()
    set_once = [] if examples is None else learner.skip_starts_from_data(examples, built)
    if set_once:
        warnings.append(
            f"the model sets {_listed(set_once)} from its first batch, but the first model must "
            "hold no data, so a parameter starts as it was built and a buffer is set anew in each "
            f"round: {REMEDY}"
        )
    own_loop = own_loop or learner.recipe.function is not None
    snapshot = learner.snapshot(None if own_loop else examples)
    layout, notes = snapshot.layout, []
    if learner.recipe.step:
        notes.append("the loss is that of train.step")
    elif objective := learner.objective:
        notes.append(f"in testing, {objective}" if own_loop else str(objective))
    if not own_loop:
        module, frozen = learner.module, set(layout.frozen)
        frozen |= _statistics_in_eval(learner, layout)
        if learner.in_eval:
            notes.append(f"left in eval(): {_listed(outermost(list(learner.in_eval)))}")
        if examples is not None:
            with learner.training():
                warnings += _trial_warnings(learner, examples)
                frozen -= _following_weights(learner, examples, frozen) | _power_vectors(module)
            state.load(module.eval(), snapshot.changing, strict=False)
        if frozen != set(layout.frozen):
            statistics = {v: mean for v, mean in layout.statistics.items() if v not in frozen}
            layout = replace(layout, frozen=sorted(frozen), statistics=statistics)
    if learner.objective:
        layout = replace(layout, objective=learner.objective.record())
    if layout.frozen:
        layout = replace(layout, frozen=layout.frozen + snapshot.tables)
    built.check()
    model = WholeModel.split(snapshot.tensors, layout).committed
    learner.base.adopt(model)
    return FirstModel(model, snapshot.layout, notes, warnings, bool(written or set_once))


def laid_out(model: Model, layout: Layout) -> Model:
    """Returns the model with the same tensors under this layout."""
    return model if layout == model.layout else Model.of(model.tensors, layout)


def _statistics_in_eval(learner: Learner, layout: Layout) -> set[str]:
    """Names the running statistics that training leaves alone. They must be frozen, as no honest
    client would undo a poisoner's change to them."""
    return {
        name
        for pair in layout.statistics.items()
        for name in pair
        if name.rpartition(".")[0] in learner.in_eval
    }


def _trial_warnings(learner: Learner, examples: Examples) -> list[str]:
    """Takes a trial batch's gradients, and says what a user might not expect of that."""
    module, objective, warnings = learner.module, learner.objective, []
    batch = learner.trial(examples)
    gradients = learner.gradients(learner.batch_loss(batch))
    names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    if idle := [name for name, found in zip(names, gradients, strict=True) if found is None]:
        warnings.append(
            f"a trial batch gave no gradient to {_listed(idle)}: freeze what should not train, or "
            "set train.loss or train.step to use it"
        )
    if learner.recipe.step or objective is None:
        return warnings
    inputs, targets = batch
    if unused := learner.caller.left_out(inputs):
        warnings.append(f"the model has no argument for {_listed(unused)}, which it does not get")
    loss, reading = objective.function, objective.reading
    if (
        loss != "model"
        and reading
        and reading.classes
        and not reading.shift
        and repeats_inputs(batch, 0)
    ):
        warnings.append("the targets are the inputs, unshifted, so the model learns to copy them")
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        warnings.append("train.loss has parameters, which do not train: make them the model's")
    if loss == "model" or is_torchs(loss):
        return warnings
    with torch.no_grad():
        outputs = learner.forward(module, batch)
    scores = find_scores(outputs)
    if isinstance(loss, str):
        if any(t is not scores and t.ndim == 0 for t in tensors_in(outputs)[1:]):
            warnings.append("the model also returns a single number, which the loss leaves out")
    elif scores is not None and isinstance(targets, Tensor) and _broadcasts(scores, targets):
        warnings.append(
            f"train.loss gets outputs of shape {tuple(scores.shape)} and targets of shape "
            f"{tuple(targets.shape)}: it must not broadcast one against the other"
        )
    return warnings


def _broadcasts(scores: Tensor, targets: Tensor) -> bool:
    return scores.numel() == targets.numel() and scores.ndim != targets.ndim


def _following_weights(learner: Learner, examples: Examples, frozen: set[str]) -> set[str]:
    """Names the buffers among `frozen` that change once the weights have, such as an average of
    those. It leaves the module's weights changed."""
    buffers = {n: b.clone() for n, b in learner.module.named_buffers() if n in frozen}
    if not buffers:
        return set()
    with torch.no_grad():
        for parameter in learner.trainable:
            parameter.add_(torch.randn_like(parameter), alpha=_NUDGE)
    try:
        learner.batch_loss(learner.trial(examples))
    except InputError:  # the nudge may have broken what the model needs of its weights
        return set()
    after = dict(learner.module.named_buffers())
    return {name for name, before in buffers.items() if not state.same(before, after[name])}


def _power_vectors(module: nn.Module) -> set[str]:
    """Names spectral norm's vectors. One of length 1 seldom changes, so a trial may not show it."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        for name, _ in layer.named_buffers(recurse=False)
        if isinstance(layer, _SpectralNorm)
        or any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
    }


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
