"""A deployed client's model and data, and the first model: all as a simulation makes them."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_chain.config.recipe import LOSSES
from fl_chain.config.settings import Settings
from fl_chain.config.validation import validated
from fl_chain.errors import InputError
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.first_model import pack_first_model
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.learning.randomness import seeded
from fl_chain.model_files import read_tensors
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Layout, Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.tallies.scales import Statistics
from fl_chain.training.datasets import Datasets, own_datasets, own_sources
from fl_chain.training.statistics import statistics_of
from fl_chain.training.workload import (
    MakeModel,
    Workload,
    build_workload,
    load_workload,
    model_maker,
    recipe_of,
    sized,
)

logger = logging.getLogger(__name__)

_TRIAL_EXAMPLES = 8


def client_workload(
    settings: Settings, schema: Mapping[str, Any] | None, client: ClientId, has_own_data: bool
) -> Workload:
    """A workload with this client's site alone. A client with no data of its own takes its part
    of the federation's `data.source`."""
    if has_own_data and not settings.flower.client:
        datasets = own_datasets(settings, _schema(schema))
        return build_workload(settings, model_maker(settings), datasets, own_id=client)
    if not _names_clients(settings):
        raise InputError("this client has no data: give --data")
    return load_workload(settings, client, _schema(schema))


def client_statistics(
    settings: Settings, draft: Mapping[str, Any], has_own_data: bool
) -> Statistics | None:
    """What this client's answers on the schema are made from; None if it gives none."""
    if not has_own_data:
        raise InputError("the sites agree on a schema from their own tables: give --data")
    schema = validated(Schema, draft, " in the columns")
    notes = list[str]()
    statistics = statistics_of(own_sources(settings, schema, notes), schema, notes)
    for note in notes:
        logger.warning("%s", note)
    return statistics if settings.answers("schema") else None


def first_model(
    settings: Settings, schema: Mapping[str, Any] | None, has_own_data: bool, weights: Path | None
) -> WholeModel:
    """The model that the owner publishes, with the `weights` of a file if one is given."""
    workload = owners_workload(settings, schema, has_own_data)
    return _with(workload.whole(workload.first), weights)


def owners_workload(
    settings: Settings, schema: Mapping[str, Any] | None, has_own_data: bool
) -> Workload:
    """The workload from which the owner, who may have no data, takes the first model."""
    make_model, declared = model_maker(settings), _schema(schema)
    settings = settings.without_validation()
    if _names_clients(settings):
        return client_workload(settings, schema, ClientId(0), has_own_data)
    if declared:
        made_up, train = _made_up(declared), settings.train
        try:
            return build_workload(settings, make_model, made_up)
        except InputError:
            # The user's own code may need the sites' form of data, which no schema describes.
            if not make_model or not (train.collate or train.step or train.loss not in LOSSES):
                raise
            return _bare(sized(make_model, made_up), settings)
    if make_model and settings.model not in MODELS:
        return _bare(make_model, settings)
    raise InputError(f"the size of the model {settings.model} depends on the data: set data.schema")


def _names_clients(settings: Settings) -> bool:
    return bool(settings.flower.client) or "source" in settings.data.model_fields_set


def _made_up(schema: Schema) -> Datasets:
    """Random examples for an owner who has no data. Any will show which buffers training
    changes."""
    inputs = torch.randn(_TRIAL_EXAMPLES, *schema.input_shape, generator=torch.Generator())
    targets = torch.zeros(_TRIAL_EXAMPLES, 1 if schema.classes else schema.outputs).squeeze(1)
    targets = targets.long() if schema.classes else targets
    return Datasets([TensorDataset(inputs, targets)], None, schema)


def _bare(make_model: MakeModel, settings: Settings) -> Workload:
    with seeded(settings.seed):
        learner = Learner(make_model(), recipe_of(settings))
        first = pack_first_model(learner, None)
    return Workload(first.model, [], learner, None, plain_layout=first.plain_layout)


def _with(model: WholeModel, weights: Path | None) -> WholeModel:
    """The model with its tensors replaced by those of a safetensors file, if one is given."""
    if weights is None:
        return model
    given, metadata = read_tensors(weights)
    tensors = dict(given)
    with suppress(InputError):  # a file of only what trains will do, if it pins this very base
        if Layout.stored_in(metadata).base == model.layout.base:
            tensors = {**model.base, **given}
    tensors |= {
        name: tensors[first] for name, first in model.layout.ties.items() if first in tensors
    }
    if difference := model.differs_from(tensors):
        raise InputError(f"{weights} does not fit: {difference}")
    typed = {name: np.asarray(t, model.tensors[name].dtype) for name, t in tensors.items()}
    if not model.committed.is_partial:
        return WholeModel(Model.of(typed, model.layout), {})
    return WholeModel.split(typed, model.layout)


def _schema(table: Mapping[str, Any] | None) -> Schema | None:
    return validated(Schema, table, " in the schema") if table else None
