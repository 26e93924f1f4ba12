"""What a run trains: the first model, each client's site, and how a model is tested."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fl_chain.config.functions import load_function
from fl_chain.config.recipe import LOSSES, OPTIMISERS, Recipe
from fl_chain.config.schedules import SCHEDULES
from fl_chain.config.settings import Settings
from fl_chain.errors import InputError
from fl_chain.learning.as_built import AsBuilt, lazy_layers
from fl_chain.learning.batches import has_labels
from fl_chain.learning.data.schema import Schema
from fl_chain.learning.examples import (
    Collate,
    DatasetExamples,
    Examples,
    all_targets,
    fingerprint,
    read_all,
)
from fl_chain.learning.first_model import FirstModel, laid_out, pack_first_model
from fl_chain.learning.learner import Learner
from fl_chain.learning.models import MODELS
from fl_chain.learning.own_training import check_training
from fl_chain.learning.randomness import agreed, seeded
from fl_chain.learning.reading import Reading
from fl_chain.learning.sites import DatasetSite, Site, WholeModelSite
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Layout, Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.runs import SCHEMA
from fl_chain.scores import Scores
from fl_chain.training.datasets import Datasets, datasets_of
from fl_chain.training.flower_clients import FlowerClients, load_flower_clients
from fl_chain.training.validation import Validator, held_back

MakeModel = Callable[..., nn.Module]

_AS_BUILT = "model as built"


@dataclass(frozen=True)
class Workload:
    """The first model, the sites that train it, and the test set. `learner` is None only where
    Flower clients bring their own model.

    `notes` tell the user what was chosen, and `warnings` what is likely to be a fault. Where the
    module `starts_from_data`, version 1's first model held some of a client's.
    """

    first: Model
    sites: list[Site]
    learner: Learner | None
    test: Examples | None
    schema: Schema | None = None
    notes: list[str] = field(default_factory=list)
    # See `FirstModel`.
    plain_layout: Layout | None = None
    flower: FlowerClients | None = None
    warnings: list[str] = field(default_factory=list)
    starts_from_data: bool = False
    # The fraction of its examples that each site keeps back. One without any has no validator.
    validation: float = 0
    validators: list[Validator | None] = field(default_factory=list)

    @property
    def plain_first(self) -> Model:
        """The first model as version 1 would have packed it."""
        return self.whole(self.first).in_one_piece(self.plain_layout)

    @property
    def reading(self) -> Reading | None:
        """How the model's outputs are read, if that is known."""
        return self.learner.objective.reading if self.learner and self.learner.objective else None

    @property
    def datasets(self) -> list[Any]:
        return [site.examples.dataset for site in self.sites if isinstance(site, DatasetSite)]

    def first_models(self, current: Callable[[], Model]) -> Iterator[Model]:
        """Yields the first model in each form that an honest owner may have published. The owner's
        data may have led to another objective, which the federation's `current` model holds."""
        yield self.first
        if not current().is_partial:  # or it cannot be version 1's, and a base is costly to copy
            yield self.plain_first
        objective = current().layout.objective
        yield laid_out(self.first, replace(self.first.layout, objective=objective))

    def whole(self, model: Model) -> WholeModel:
        """Joins a committed model with the frozen base that it pins."""
        return self.learner.whole(model) if self.learner else WholeModel(model, {})

    def scores(self, model: Model, number: int, threshold: float | None = None) -> Scores:
        """Tests the model of round `number` on the test set, or else through the Flower clients,
        who take no `threshold`."""
        if self.learner and self.test is not None:
            return self.learner.score(model, self.test, threshold)
        return self.flower.scores(self.whole(model), number) if self.flower else Scores()

    def result(self, model: Model) -> Any:
        """The model in the form that users get: a torch module, or Flower's arrays."""
        if self.learner:
            return self.learner.load(model)
        return self.flower and self.flower.result(model)

    def fingerprints(self, earlier: Mapping[str, Any] | None = None) -> dict[str, str]:
        """Hashes of the first model and the data, to notice that a resumed run is another one than
        that of the `earlier` summary. Version 1 hashed the first model in one piece."""
        first, known = self.first.hash.hex(), (earlier or {}).get("fingerprints", {})
        if not self.first.is_partial or known.get("first model", first) != first:
            first = self.plain_first.hash.hex()
        data = fingerprint(site.examples for site in self.sites if isinstance(site, DatasetSite))
        flower = self.flower.fingerprints() if self.flower else {}
        hashes = {"first model": first, "data": data, **flower}
        is_version_1s = known and "train.outputs" not in (earlier or {}).get("settings", {})
        if self.starts_from_data and (is_version_1s or _AS_BUILT in known):
            # That first model cannot be made again, so from now on the run is known by this one.
            hashes |= {"first model": known["first model"], _AS_BUILT: self.first.hash.hex()}
        return hashes


def recipe_of(settings: Settings) -> Recipe:
    """The settings `train.*`, with the functions that they name loaded."""
    fields = dict(settings.train)
    known: dict[str, Any] = dict.fromkeys(("collate", "step", "evaluate", "function"), ())
    for name, builtins in (known | {"optimiser": OPTIMISERS, "loss": LOSSES}).items():
        if isinstance(fields[name], str) and fields[name] not in builtins:
            fields[name] = load_function(f"train.{name}", fields[name], builtins)
    if isinstance(fields["loss"], type):  # such as torch.nn:NLLLoss
        fields["loss"] = fields["loss"]()
    if isinstance(name := fields["schedule"], str):
        names = ("constant", *SCHEDULES)
        fields["schedule"] = SCHEDULES.get(name) or load_function("train.schedule", name, names)
    recipe = Recipe(**fields | {"horizon": settings.horizon}, task=settings.known_task)
    for number in (1, recipe.horizon or 1):  # a schedule is most often wrong at its ends
        recipe.rate_in(number)
    check_training(recipe)
    return recipe


def stored_schema(folder: Path | None) -> Schema | None:
    """A run's schema, if it has one. Its files may give this release another than they gave it."""
    return Schema.load(folder / SCHEMA) if folder and (folder / SCHEMA).is_file() else None


def load_workload(
    settings: Settings, only: ClientId | None = None, schema: Schema | None = None
) -> Workload:
    """Builds the model and the sites that the settings name. A deployed client asks for `only` its
    own site, and gives its federation's `schema`."""
    make_model = model_maker(settings)
    if settings.flower.client:
        clients = load_flower_clients(settings, only)
        return build_workload(settings, make_model, Datasets(clients, None))
    datasets = datasets_of(settings, scale_arrays=settings.model in MODELS, schema=schema)
    if only is not None and only >= len(datasets.clients):
        raise InputError(f"data.source has no part for client {only}: give --data")
    return build_workload(settings, make_model, datasets, only, only)


def build_workload(
    settings: Settings,
    make_model: MakeModel | None,
    datasets: Datasets,
    only: ClientId | None = None,
    own_id: ClientId | None = None,
) -> Workload:
    """Makes the first model, and a site for each of `datasets.clients`, or for `only` one. Each is
    a dataset or a Flower client. The model is sized by all of them in either case. `own_id` is
    that of a deployed client, which decides the rows that it keeps back."""
    recipe, schema = recipe_of(settings), datasets.schema
    make_module = make_model and sized(make_model, datasets, recipe.collate)
    given = datasets.clients if only is None else [datasets.clients[only]]
    ids = range(len(given)) if own_id is None else [own_id]
    flower = FlowerClients.among(given, settings, recipe)
    flower_sites = flower.sites if flower else {}
    owners = [f"client {i if only is None else only}'s data" for i in range(len(given))]
    data = {
        index: DatasetExamples(given[index], owners[index])
        for index in range(len(given))
        if index not in flower_sites
    }
    if settings.validation is None:
        settings = settings.with_validation(datasets.own_files)
    fraction, held = (settings.validation or 0) * settings.answers("scores"), {}
    for index in data if fraction else ():
        kept, held[index] = held_back(data[index], fraction, schema, [settings.seed, ids[index]])
        data[index] = DatasetExamples(kept, owners[index])
    test = None if datasets.test is None else DatasetExamples(datasets.test, "the test set")
    if test is not None and len(test) == 0:
        raise InputError("the test set is empty")
    if not flower and not any(map(len, data.values())):
        raise InputError("no client has any example")
    if make_module is None and (data or test is not None):
        raise InputError("datasets need a model: only Flower clients bring their own")

    if schema and recipe.task == "auto" and (schema.classes or schema.target):
        recipe = replace(recipe, task="classification" if schema.classes else "regression")
    has_own_lazy_layers = False
    with seeded(settings.seed):
        if make_module is None:
            assert flower is not None
            learner, model = None, flower.first_model()
            first = FirstModel(model, model.layout)
        else:
            with agreed(settings.seed):  # it may have random constants that no model file holds
                learner = Learner(make_module(), recipe)
                data = {i: learner.examples(part.dataset, owners[i]) for i, part in data.items()}
                test = None if test is None else learner.examples(test.dataset, "the test set")
                largest_first = sorted(filter(len, data.values()), key=len, reverse=True)
                built = AsBuilt(learner.module)
                has_own_lazy_layers = _shape(
                    learner, built, [*largest_first, *filter(None, [test])]
                )
            fitting = _study(learner, largest_first, test)
            first = pack_first_model(learner, fitting, bool(flower), built)
            learner.base.remake = partial(_remade, make_module, settings.seed)
            if flower:
                flower.adopt(learner.load(first.model))
    sites: list[Site] = [
        DatasetSite(learner, data[index]) if learner and index in data else flower_sites[index]
        for index in range(len(given))
    ]
    if learner and first.model.is_partial:
        sites = [
            WholeModelSite(s, learner) if i in flower_sites else s for i, s in enumerate(sites)
        ]
    warnings = datasets.notes + first.warnings + (flower.warnings if flower else [])
    if recipe.evaluate and test is None and not fraction:
        warnings.append("train.evaluate is not called, as there is no test set")
    workload = Workload(
        first.model,
        sites,
        learner,
        test,
        schema and schema.for_model(first.model),
        first.notes,
        first.plain_layout,
        flower,
        warnings,
        first.starts_from_data or has_own_lazy_layers,
        fraction,
    )
    validators = (_validator(workload, i, held.get(i), settings) for i in range(len(given)))
    return replace(workload, validators=list(validators)) if fraction else workload


def _validator(workload: Workload, index: int, held: Any, settings: Settings) -> Validator | None:
    """Scores on the rows that a site has `held` back. A Flower client has its own `evaluate`."""
    learner, flower = workload.learner, workload.flower
    if flower and index in flower.sites:
        return Validator(lambda m, n, _: flower.evaluation(index, workload.whole(m), n), settings)
    if learner is None or len(held) == 0:
        return None
    examples = learner.examples(held, "the rows that it keeps back")
    return Validator(lambda model, _, cut: learner.evaluate(model, examples, cut), settings)


def model_maker(settings: Settings) -> MakeModel | None:
    """The function that the setting `model` names. None where Flower clients bring their own."""
    if settings.model not in MODELS:
        return load_function("model", settings.model, MODELS)
    return None if settings.flower.client else MODELS[settings.model]


def takes_sizes(make_model: MakeModel) -> bool:
    """Whether this is a built-in model, or a function with two required arguments."""
    parameters = inspect.signature(make_model).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return make_model in MODELS.values() or len(required) == 2


def sized(
    make_model: MakeModel, datasets: Datasets, collate: Collate | None = None
) -> Callable[[], nn.Module]:
    """Fills in the inputs' shape and the count of outputs, for a function that `takes_sizes`. Any
    other is called with no arguments."""
    if not takes_sizes(make_model):
        return make_model
    if datasets.schema:
        return partial(make_model, datasets.schema.input_shape, datasets.schema.outputs)
    examples = [DatasetExamples(data, "the training set", collate) for data in datasets.clients]
    inputs, targets = next(read_all(max(examples, key=len)))
    if isinstance(inputs, list | dict):
        raise InputError("a built-in model takes one input tensor: set model to your own")
    if isinstance(targets, Tensor) and has_labels(targets) and targets.is_floating_point():
        return partial(make_model, tuple(inputs.shape[1:]), targets[0].numel())
    classes = 1 + max(int(all_targets(part).max()) for part in examples if len(part))
    return partial(make_model, tuple(inputs.shape[1:]), classes)


def _remade(make_module: Callable[[], nn.Module], seed: int) -> nn.Module:
    with seeded(seed), agreed(seed):
        return make_module()


def _shape(learner: Learner, built: AsBuilt, candidates: Sequence[Examples]) -> bool:
    """Gives lazy layers their shapes, by the first of `candidates` that fits. Tells whether any of
    them may read its input's values too, as torch's own do not."""
    is_own = [
        not type(layer).__module__.startswith("torch.") for layer in lazy_layers(learner.module)
    ]
    errors = []
    for examples in candidates:
        try:
            learner.shape_lazy_layers(examples, built)
        except InputError as error:
            errors.append(error)
    if errors and lazy_layers(learner.module):  # or a later trial would start them from the data
        raise errors[0]
    return any(is_own)


def _study(learner: Learner, sites: Sequence[Examples], test: Examples | None) -> Examples | None:
    """Chooses the learner's objective for all `sites`, and returns examples that fit the model.

    Raises if none fit. A client whose own examples do not fit is told so each round.
    """
    recipe = learner.recipe
    # A user's own loop may take data of any form, and needs an objective only for testing.
    candidates = sites if sites and not recipe.function else [*filter(None, [test])]
    errors = []
    for examples in candidates:
        try:
            if recipe.step:
                learner.try_step(examples)
            # A step may use the outputs in any way, so only a stated task says what they mean.
            if not recipe.step or recipe.task != "auto":
                is_optional = recipe.step or (recipe.function and recipe.evaluate)
                with suppress(InputError) if is_optional else nullcontext():
                    learner.infer_objective(examples, candidates)
        except InputError as error:
            errors.append(error)
        else:
            return examples
    if errors and recipe.function:
        raise InputError(
            f"{errors[0]}; or set train.evaluate, to score the test set yourself"
        ) from errors[0].__cause__
    if errors:
        raise errors[0]
    return None
