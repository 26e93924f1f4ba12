"""Plays a whole training run: sets up the parties, plays the rounds, and saves the results."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.archive import restore_chain
from fl_chain.config.functions import name_of, takes
from fl_chain.errors import InputError, RoundFailed, UnusableUpdate
from fl_chain.lab.catalogue import DEFENCES, find_attack, find_defence
from fl_chain.lab.defence import Defence
from fl_chain.learning.state import copied
from fl_chain.prediction.meaning import Meaning
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.protocol.rules import DEFAULT_RULE
from fl_chain.protocol.server_step import Trajectory
from fl_chain.runs import SECRETS, read_summary, stored_settings
from fl_chain.simulation.aggregators import Aggregator, PlaintextAggregator, PrivateAggregator
from fl_chain.simulation.arguments import private_rule
from fl_chain.simulation.display import Display
from fl_chain.simulation.federation import LocalFederation, Restored
from fl_chain.simulation.keywords import Keywords
from fl_chain.simulation.records import RoundRecord, Run, best_of
from fl_chain.simulation.run_folder import RunFolder, check_usable
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.tallies import LocalTallies, PlaintextTallies
from fl_chain.simulation.tracking import check_installed, tracking
from fl_chain.simulation.trainer import Trainer
from fl_chain.simulation.validation import Validating, check_validation, is_out_of_patience
from fl_chain.simulation.watermarks import enrol_owners
from fl_chain.simulation.workers import Train, workers
from fl_chain.training.datasets import Datasets
from fl_chain.training.flower_clients import load_flower_clients
from fl_chain.training.workload import Workload, build_workload, load_workload, stored_schema


@dataclass(frozen=True)
class Options:
    """How a run is played and reported; none of it changes the model."""

    out: Path | None = None
    progress: bool = True
    rpc: str | None = None
    artifacts: Path = SHIPPED
    resume: bool = False
    test_every_round: bool = True
    on_round: Callable[[RoundRecord], object] | None = None


def simulate(
    make_model: nn.Module | Callable[..., nn.Module] | None,
    client_datasets: Sequence[Any] | Datasets,
    test: Any = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = True,
    rpc: str | None = None,
    artifacts: str | Path = SHIPPED,
    on_round: Callable[[RoundRecord], object] | None = None,
    **settings: Unpack[Keywords],
) -> Run:
    """Trains a model on one dataset, or one Flower client, for each client. `settings` are those of
    `fl-chain simulate`, as in `rounds=10, train={"rate": 0.05}`. `out` is a run folder to write.
    `on_round` is called with each new round's record."""
    if isinstance(client_datasets, Sequence):
        client_datasets = Datasets(list(client_datasets), None)
    if not isinstance(client_datasets, Datasets):
        raise InputError("client_datasets must be a list with one dataset for each client")
    datasets = client_datasets if test is None else replace(client_datasets, test=test)
    count = {"clients": len(datasets.clients)} if datasets.clients else {}
    parsed = SimulationSettings.of(count, settings)
    if parsed.flower.client:
        if datasets.clients:
            raise InputError("flower.client makes the clients, so client_datasets must be []")
        datasets = replace(datasets, clients=load_flower_clients(parsed))
    parsed = parsed.with_clients(len(datasets.clients))
    for name in {"model", "data"} & parsed.model_fields_set:
        raise InputError(f"simulate() takes its {name} as an argument, not as a setting")
    if isinstance(make_model, nn.Module):
        make_model = partial(copied, make_model)
    elif make_model is not None and not callable(make_model):
        raise InputError(f"make_model must be a function or a module, not {make_model!r}")
    options = Options(None if out is None else Path(out), progress, rpc, Path(artifacts), resume)
    options = replace(options, on_round=on_round)
    defence, parsed = check(parsed, options), _keeping_validation(parsed, options)
    return _run(
        parsed, defence, build_workload(parsed, make_model, datasets), options, ("model", "data.")
    )


def simulate_from(settings: SimulationSettings, options: Options) -> Run:
    """Plays a run whose model and data the settings name, as `fl-chain simulate` does."""
    defence, settings = check(settings, options), _keeping_validation(settings, options)
    is_resumed = options.out and options.resume and read_summary(options.out)
    workload = load_workload(settings, schema=stored_schema(options.out) if is_resumed else None)
    return _run(settings.with_clients(len(workload.sites)), defence, workload, options)


def check(settings: SimulationSettings, options: Options) -> Defence:
    """Refuses bad settings and options before any data is loaded. Returns the rule as a Python
    function, on which an attacker can try its updates."""
    if options.out:
        check_usable(options.out, options.resume)
    elif options.resume:
        raise InputError("resume needs out, the folder of the run")
    if options.resume and options.rpc:
        raise InputError("a resumed run goes on from its folder, on a private Anvil: leave out rpc")
    if settings.ray and settings.privacy.epsilon:
        raise InputError(
            "privacy.epsilon needs each client's account in one place, and Ray copies sites to "
            "its workers: leave out ray"
        )
    if options.on_round is not None and not takes(options.on_round, None):
        raise InputError("on_round must be a function of one argument, the round's record")
    check_installed(settings.track)
    settings.with_validation(by_default=False)
    find_attack(settings.attack.name)
    if not settings.private:
        return find_defence(settings.rule)
    private_rule(settings.rule, options.artifacts)
    # A user's own contract has no twin here.
    return DEFENCES.get(name_of(settings.rule), DEFENCES[DEFAULT_RULE])


def _keeping_validation(settings: SimulationSettings, options: Options) -> SimulationSettings:
    """A resumed run keeps back the rows that it did, which must be known before any is loaded."""
    if options.out and options.resume and (stored := stored_settings(options.out)):
        fraction = settings.continuing(stored).validation
        return settings.model_copy(update={"validation": fraction})
    return settings


def _run(
    settings: SimulationSettings,
    defence: Defence,
    workload: Workload,
    options: Options,
    unused: tuple[str, ...] = (),
) -> Run:
    """Plays every round that is still missing. Settings whose keys begin with one of `unused` stay
    out of the summary, as `simulate`'s arguments have replaced them."""
    if options.out and options.resume and (stored := stored_settings(options.out)):
        settings = settings.continuing(stored)
    if workload.flower and workload.flower.rounds and "rounds" not in settings.model_fields_set:
        settings = settings.model_copy(update={"rounds": workload.flower.rounds})
    settings = settings.model_copy(update={"validation": workload.validation})
    check_validation(settings, workload.validators, workload.first)
    trainer = Trainer(settings, defence, workload)
    with ExitStack() as stack:
        folder = checkpoint = None
        about = _about(settings, unused, trainer)
        if options.out:
            about["fingerprints"] = workload.fingerprints(read_summary(options.out))
            folder = stack.enter_context(RunFolder(options.out, options.resume, about))
            checkpoint = folder.checkpoint()
        model = checkpoint.model if checkpoint else workload.first
        records = checkpoint.records if checkpoint else []
        previous = checkpoint.previous if checkpoint else None
        start = Trajectory(model, settings.server.step, len(records), previous)
        if workload.flower and options.out:
            workload.flower.keep_state(options.out / SECRETS, len(records))

        sizes = settings.sizes_given(trainer.pool.examples)
        best, panel = (checkpoint.best, checkpoint.panel) if checkpoint else (None, [])
        plain = PlaintextTallies(settings.thresholds, settings.topics, panel)
        aggregator: Aggregator
        if settings.private:
            federation = _federation(
                settings, sizes, options, folder if checkpoint else None, stack
            )
            aggregator = PrivateAggregator(federation, start, best)
        else:
            federation = None
            memory = checkpoint.memory if checkpoint else Memory()
            aggregator = PlaintextAggregator(defence, start, settings, sizes, memory)
        tallies = LocalTallies(federation) if federation and settings.validation else plain
        validating = Validating(workload.validators, tallies.scores, trainer.attackers, best)
        marks = enrol_owners(trainer.owners, workload, settings, federation, options.out)
        trainer.protect(marks, options.out and options.out / SECRETS, records)
        trainer.pool.bound = bytes.fromhex(records[0].model_hash) if records else None
        if folder:
            folder.start(federation, workload.schema)
            folder.save(aggregator, records, validating.best, plain.panel)
            stack.callback(folder.save_whole, workload.whole)
        display = stack.enter_context(Display(settings, options.progress))
        display.start(federation.address if federation else None, workload, trainer.attackers)
        if records:
            display.print(f"resuming after round {len(records)}")
        track = stack.enter_context(
            tracking(settings.track, options.out, about["settings"], records, display.print)
        )

        train = stack.enter_context(workers(trainer.pool))
        for commits in range(len(records), settings.rounds):
            if is_out_of_patience(records, settings.stop.patience):
                break
            try:
                model, record = _round(aggregator, trainer, train, commits, display)
            except RoundFailed:
                if folder:
                    folder.save_chain()  # the round's transactions say why it failed
                raise
            trainer.pool.bound = trainer.pool.bound or model.hash
            if settings.validation:
                record = validating.score(model, record, records)
            # Where the run may stop early, any model may be the last.
            if options.test_every_round or settings.stop.is_set or commits + 1 == settings.rounds:
                record = replace(record, **trainer.test(model, commits + 1, record.threshold))
            records.append(record)
            if folder:
                folder.save(aggregator, records, validating.best, plain.panel)
            display.round(records[-1])
            track()
            if options.on_round is not None:
                options.on_round(records[-1])
    run = _result(settings, workload, trainer, records, model, validating.best, options.out)
    display.finish(run)
    return run


def _result(
    settings: SimulationSettings,
    workload: Workload,
    trainer: Trainer,
    records: list[RoundRecord],
    model: Model,
    best: Model | None,
    folder: Path | None,
) -> Run:
    """What a finished run gives its caller."""
    chosen = best_of(records)
    # A learner loads every model into its one module.
    best_model = workload.result(best) if best and best.hash != model.hash else None
    best_model = copied(best_model) if isinstance(best_model, nn.Module) else best_model
    owners, last = trainer.findings(model), workload.result(model)
    return Run(
        **records[-1].score_fields(),
        model_hash=model.hash.hex(),
        attackers=trainer.attackers,
        owners=owners,
        clients=settings.clients,
        folder=folder,
        model=last,
        schema=workload.schema,
        rounds=records,
        _meaning=Meaning.of(workload.reading, settings),
        threshold=records[-1].threshold,
        best_model=best and (last if best_model is None else best_model),
        best_round=chosen.round if chosen else None,
        best_threshold=chosen.threshold if chosen else None,
    )


def _round(
    aggregator: Aggregator, trainer: Trainer, train: Train, commits: int, display: Display
) -> tuple[Model, RoundRecord]:
    """Trains the invited clients and aggregates. Returns the new model and the round's record."""
    start = time.perf_counter()
    updates = trainer.updates(train, aggregator, commits, partial(display.working, commits))
    training = time.perf_counter() - start
    try:
        record = aggregator.play(
            updates, trainer.context(aggregator.model_of(ClientId(0)), commits)
        )
    except RoundFailed as failure:
        # A fault in the user's own code keeps its traceback.
        causes = (
            update.__cause__ for update in updates.values() if isinstance(update, UnusableUpdate)
        )
        raise failure from next(filter(None, causes), None)
    return aggregator.trajectory.model, replace(
        record, epsilon=trainer.epsilon(), seconds={"training": training, **record.seconds}
    )


def _about(
    settings: SimulationSettings, unused: tuple[str, ...], trainer: Trainer
) -> dict[str, Any]:
    """Describes the run for its summary."""
    flat = {key: value for key, value in settings.flat().items() if not key.startswith(unused)}
    return {
        "attackers": trainer.attackers,
        "owners": trainer.owners,
        "settings": flat,
    }


def _federation(
    settings: SimulationSettings,
    sizes: list[int],
    options: Options,
    earlier: RunFolder | None,
    stack: ExitStack,
) -> LocalFederation:
    """Starts a federation on a new chain, or on the replayed chain of an `earlier` run."""
    rpc, restored = options.rpc, None
    if earlier:
        contract = stack.enter_context(restore_chain(earlier.path))
        rpc, restored = contract.node.url, Restored(contract.address, earlier.parties())
    federation = LocalFederation(
        settings.clients,
        settings.edges,
        name_of(settings.rule),
        distances=settings.distances,
        invited=settings.invited,
        colluding_edges=settings.colluding_edges,
        faulty_edges=settings.faulty_edges,
        hostile_clients=settings.hostile_clients,
        sizes=sizes,
        confirmations=settings.confirmations,
        rpc=rpc,
        artifacts=options.artifacts,
        restored=restored,
        secrets=options.out and options.out / SECRETS,
        server_step=settings.server.step,
        topics=settings.topics,
    )
    return stack.enter_context(federation)
