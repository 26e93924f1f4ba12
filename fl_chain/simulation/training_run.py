"""A whole training run."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fl_chain.chain.abi import SHIPPED
from fl_chain.errors import InputError
from fl_chain.lab.catalogue import DEFENCES
from fl_chain.lab.defence import Defence
from fl_chain.learning.learner import Learner
from fl_chain.protocol.model import Model
from fl_chain.protocol.rules import DEFAULT_RULE
from fl_chain.simulation.arenas import Arena, PlaintextArena, PrivateArena
from fl_chain.simulation.arguments import rule_contract
from fl_chain.simulation.display import Display
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.plugins import find_attack, find_defence
from fl_chain.simulation.records import RoundRecord, Run
from fl_chain.simulation.run_folder import RunFolder, check_unused
from fl_chain.simulation.settings import Settings
from fl_chain.simulation.sources import Data, prepare
from fl_chain.simulation.trainer import Scores, Trainer


@dataclass(frozen=True)
class Options:
    """How a run is played and reported; none of it changes the model."""

    out: Path | None = None
    progress: bool = True
    rpc: str | None = None
    artifacts: Path = SHIPPED
    test_every_round: bool = True


def simulate(
    make_model: Callable[[], nn.Module],
    client_datasets: Sequence[Data],
    test: Data | None = None,
    *,
    out: str | Path | None = None,
    progress: bool = True,
    rpc: str | None = None,
    artifacts: str | Path = SHIPPED,
    **settings: Any,
) -> Run:
    """Trains a classifier on one dataset a client. `settings` are those of `fl-chain simulate`, as
    in `rounds=10, train={"rate": 0.05}`. With `out`, it leaves a run folder."""
    if isinstance(make_model, nn.Module):
        make_model = partial(copy.deepcopy, make_model)
    if not isinstance(client_datasets, Sequence):
        raise InputError("client_datasets must be a list with one dataset for each client")
    parsed = Settings.of({"clients": len(client_datasets)}, settings)
    if parsed.clients != len(client_datasets):
        raise InputError(
            f"clients is {parsed.clients}, but there are {len(client_datasets)} datasets"
        )
    for name in {"model", "data"} & parsed.model_fields_set:
        raise InputError(f"simulate() takes its {name} as an argument, not as a setting")
    options = Options(None if out is None else Path(out), progress, rpc, Path(artifacts))
    trainer = Trainer(parsed, check(parsed, options), make_model, client_datasets, test)
    return _run(parsed, trainer, options, parsed.model_dump(exclude={"model", "data"}))


def simulate_from(settings: Settings, options: Options) -> Run:
    """A run whose model and data the settings name."""
    trainer = Trainer(settings, check(settings, options), *prepare(settings))
    return _run(settings, trainer, options, settings.model_dump())


def first_model(settings: Settings) -> Model:
    return Learner(prepare(settings)[0]()).snapshot()


def check(settings: Settings, options: Options) -> Defence:
    """Refuses what it can before data is loaded. Gives the rule as an attacker can try it."""
    if options.out:
        check_unused(options.out)
    find_attack(settings.attack.name)
    if not settings.private:
        return find_defence(settings.rule)
    rule_contract(settings.rule, options.artifacts)
    # A user's own contract has no twin here.
    return DEFENCES.get(settings.rule, DEFENCES[DEFAULT_RULE])


def _run(settings: Settings, trainer: Trainer, options: Options, shown: dict[str, Any]) -> Run:
    model = trainer.learner.snapshot()
    records: list[RoundRecord] = []
    with ExitStack() as stack:
        arena: Arena
        if settings.private:
            federation = stack.enter_context(_federation(settings, options))
            arena = PrivateArena(federation, model)
            contract, address = federation.contract, federation.address
        else:
            arena = PlaintextArena(find_defence(settings.rule), model)
            contract, address = None, None
        folder = options.out and RunFolder(options.out, contract)
        display = stack.enter_context(Display(settings, options.progress))
        display.start(address, model.dimension, trainer.attackers)
        summary = {"attackers": trainer.attackers, "contract": address, "settings": shown}
        for commits in range(settings.rounds):
            try:
                start = time.perf_counter()
                updates = trainer.updates(
                    arena.model_of, commits, partial(display.working, commits)
                )
                training = time.perf_counter() - start
                record = arena.play(updates, trainer.context(model, commits))
                model = arena.model_of(0)
                tested = options.test_every_round or commits + 1 == settings.rounds
                scores = trainer.test(model) if tested else Scores()
                seconds = {"training": training, **record.seconds}
                records.append(replace(record, seconds=seconds, **asdict(scores)))
            finally:  # a failed round's transactions say why it failed
                if folder:
                    folder.save(model, records, summary)
            display.round(records[-1])
    module = trainer.learner.load(model)
    run = Run(
        records[-1].accuracy, model.hash.hex(), trainer.attackers, options.out, module, records
    )
    display.finish(run)
    return run


def _federation(settings: Settings, options: Options) -> LocalFederation:
    return LocalFederation(
        settings.clients,
        settings.edges,
        settings.rule,
        colluding_edges=settings.colluding_edges,
        faulty_edges=settings.faulty_edges,
        hostile_clients=settings.hostile_clients,
        confirmations=settings.confirmations,
        rpc=options.rpc,
        artifacts=options.artifacts,
    )
