"""A deployed client's model and data, and the first model: all as a simulation makes them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.utils.data import TensorDataset

from fl_chain.errors import InputError
from fl_chain.learning import state
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.learning.randomness import seeded
from fl_chain.protocol.model import Model
from fl_chain.simulation.settings import Settings, validated
from fl_chain.simulation.sources import Datasets, datasets_of, own_datasets
from fl_chain.simulation.workload import (
    MakeModel,
    Workload,
    assemble,
    flower_client,
    own_model,
    recipe_of,
    sized,
)

_TRIAL_EXAMPLES = 8


def client_workload(
    settings: Settings, schema: Mapping[str, Any] | None, client: int, has_own_data: bool
) -> Workload:
    """With one site. A client with no data of its own takes its part of `data.source`."""
    own = own_model(settings)
    if settings.flower.client:
        return assemble(settings, own, Datasets([flower_client(settings, client)], None))
    if has_own_data:
        datasets = everyone = own_datasets(settings, _schema(schema))
    elif "source" in settings.data.model_fields_set:
        everyone = datasets_of(settings, scale_arrays=not own, schema=_schema(schema))
        if client >= len(everyone.clients):
            raise InputError(f"data.source has no part for client {client}: give --data")
        datasets = replace(everyone, clients=[everyone.clients[client]])
    else:
        raise InputError("this client has no data: give --data")
    return assemble(settings, sized(own or MODELS[settings.model], everyone, not own), datasets)


def first_model(
    settings: Settings, schema: Mapping[str, Any] | None, has_own_data: bool, weights: Path | None
) -> Model:
    """The owner may have no data. Then made-up examples show which buffers training changes."""
    own, declared = own_model(settings), _schema(schema)
    if settings.flower.client or "source" in settings.data.model_fields_set:
        workload = client_workload(settings, schema, 0, has_own_data)
    elif declared:
        inputs = torch.randn(_TRIAL_EXAMPLES, *declared.input_shape, generator=torch.Generator())
        shape = [_TRIAL_EXAMPLES] + [declared.outputs] * (not declared.classes)
        made_up = Datasets([TensorDataset(inputs, torch.zeros(shape))], None, declared)
        workload = assemble(
            settings, sized(own or MODELS[settings.model], made_up, not own), made_up
        )
    elif own:
        return _with(_bare(own, settings), weights)
    else:
        raise InputError(
            f"the size of the model {settings.model} depends on the data: set data.schema"
        )
    return _with(workload.first, weights)


def _bare(make_model: MakeModel, settings: Settings) -> Model:
    with seeded(settings.seed):
        return Learner(make_model(), recipe_of(settings)).snapshot()


def _with(model: Model, weights: Path | None) -> Model:
    if weights is None:
        return model
    try:
        tensors = state.arrays_of(safetensors.torch.load_file(weights))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {weights} as safetensors: {error}") from None
    tensors |= {
        name: tensors[first] for name, first in model.layout.ties.items() if first in tensors
    }
    if difference := model.differs_from(tensors):
        raise InputError(f"{weights} does not fit: {difference}")
    typed = {name: tensor.astype(model.tensors[name].dtype) for name, tensor in tensors.items()}
    return Model.of(typed, model.layout)


def _schema(table: Mapping[str, Any] | None) -> Schema | None:
    return validated(Schema, table, " in the schema") if table else None
