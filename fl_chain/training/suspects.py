"""Loads a model that is suspected of carrying watermarks, so that it can be questioned."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import nn

from fl_chain.config.functions import load_function
from fl_chain.config.recipe import Recipe
from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.model_files import read_tensors
from fl_chain.protocol.model import Layout
from fl_chain.training.datasets import Datasets
from fl_chain.training.workload import sized
from fl_chain.watermark.verification import Predict


def load_suspect(
    path: Path, architectures: Sequence[str], shape: Sequence[int], classes: int
) -> Predict:
    """Loads a file's tensors into the first of these architectures, or of the built-in ones, that
    they fit."""
    tensors, metadata = read_tensors(path)
    layout = Layout()
    with suppress(InputError):  # a suspect need not be a file of ours
        layout = Layout.stored_in(metadata)
    if layout.leaves_out(tensors):
        raise InputError(f"{path} holds only what trains: give the whole model's file")
    known = Datasets([], None, Schema(shape=tuple(shape), outputs=classes))
    for name in dict.fromkeys([*architectures, *MODELS]):
        make = MODELS.get(name) or load_function("--architecture", name, MODELS)
        with suppress(RuntimeError, InputError):
            module: nn.Module = sized(make, known)()
            state.load(module, tensors)
            return partial(Learner(module.requires_grad_(), Recipe()).outputs, module.eval())
    raise InputError(f"{path} fits no model that is known here: give --architecture or --predict")
