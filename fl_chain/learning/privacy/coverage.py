"""Refuses a model through which an example could reach the update other than by its gradient."""

import torch
from torch import nn

from fl_chain.errors import InputError
from fl_chain.learning.as_built import AsBuilt
from fl_chain.learning.examples import Examples
from fl_chain.learning.learner import Learner
from fl_chain.protocol.model import Model


def check_covered(learner: Learner, model: Model, examples: Examples) -> None:
    """Raises an `InputError` that names the remedy, if DP-SGD cannot cover the learner's module or
    its choice of loss. One of `examples` serves for a trial."""
    module = learner.load(model)
    for name, layer in module.named_modules():
        if trouble := _trouble_with(layer):
            raise InputError(
                f"privacy.epsilon cannot cover the model's {type(layer).__name__} {name!r}, as "
                + trouble
            )
    if learner.objective and learner.objective.guessed:
        raise InputError(
            "privacy.epsilon cannot let the targets' values choose the loss: set train.loss to "
            "mse, binary-cross-entropy or, for one-hot rows, cross-entropy, with train.class_axis "
            "if those have more than two axes"
        )
    with learner.training():
        written = len(examples) and _written_in_training(learner, module, examples)
    if written:
        raise InputError(
            f"privacy.epsilon cannot cover a model that writes to its {written} as it runs, since "
            "no noise hides that: let it keep nothing from one call to the next"
        )


def _trouble_with(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        return (
            "it mixes a batch's examples: use GroupNorm or LayerNorm, as "
            "opacus.validators.ModuleValidator.fix(model) does"
        )
    if getattr(layer, "track_running_stats", False):
        return "it keeps statistics of the data: set track_running_stats=False"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
        return "it rescales the rows that the data looks up: leave out max_norm"
    return None


def _written_in_training(learner: Learner, module: nn.Module, examples: Examples) -> str | None:
    """Names a tensor of the module that a call of it replaces or writes to."""

    def tensors() -> dict[str, torch.Tensor]:
        attributes = {
            f"{path}.{name}".lstrip("."): value
            for path, layer in module.named_modules()
            for name, value in vars(layer).items()
            if isinstance(value, torch.Tensor)
        }
        return attributes | dict(module.named_parameters()) | dict(module.named_buffers())

    before = {name: (tensor, tensor._version) for name, tensor in tensors().items()}
    built = AsBuilt(module)  # torch does not count writes through `.data`
    try:
        learner.forward(module, examples.batch(torch.arange(1)))
    except InputError:  # its data does not fit, which it is told in each round
        return None
    for name, tensor in tensors().items():
        old, version = before.get(name, (None, 0))
        if old is not tensor or version != tensor._version:
            return name
    return next(iter(built.restore()), None)
