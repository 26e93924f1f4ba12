"""Time tallies in one process: every site, every edge and the chain. Prints one JSON line.

Usage: tallies.py SITES COLUMNS

It agrees on a schema of so many columns, and tallies three models' scores on 1,000 rows a site.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

from fl_chain import LocalFederation
from fl_chain.node.survey import follow_survey
from fl_chain.node.transport import fetch_totals
from fl_chain.protocol.parameters import ClientId
from fl_chain.scores import Evaluation, Scores
from fl_chain.simulation.tallies import LocalTallies
from fl_chain.tallies.scales import Column, Question, Statistics
from fl_chain.tallies.topics import Survey, Topics
from fl_chain.tallies.validation import answer


def cost(federation: LocalFederation, work: Callable[[], object]) -> dict[str, float]:
    assert federation.anvil is not None
    chain, first = psutil.Process(federation.anvil.pid), len(federation.node.sent)
    start = time.process_time() + sum(chain.cpu_times()[:2])
    work()
    cpu = time.process_time() + sum(chain.cpu_times()[:2]) - start
    return {"cpu_s": round(cpu, 2), "gas": sum(sent.gas for sent in federation.node.sent[first:])}


def measure(sites: int, columns: int) -> dict[str, object]:
    rng, survey = np.random.default_rng(0), Survey(bytes(range(32)), columns, 2)
    ids = list(map(ClientId, range(sites)))
    with LocalFederation(sites, topics=Topics(survey, scores=True)) as federation:
        tallies, sizes = LocalTallies(federation), list[int]()
        contract = tallies.contract
        fetch = partial(fetch_totals, tallies.clients[0].transport, range(5))

        def agree() -> None:
            means = rng.normal(60, 3, (sites, columns)).tolist()
            own = [Statistics([900, 100], [Column(m, 15, False) for m in r]) for r in means]
            while isinstance(
                step := follow_survey(survey, contract, contract.status(), fetch), Question
            ):
                sizes.append(step.form.dimension)
                contract.ask(federation.owner, step.subject, step.has_counts)
                tallies.play(step.form, {id_: step.answer(own[id_]) for id_ in ids})

        def score() -> None:
            log_odds, labels = rng.normal(size=(1000, 2)), rng.integers(2, size=1000)
            rows = Evaluation(Scores(loss=1), 1000, log_odds, labels)
            tallies.scores({id_: answer(rows, True, None) for id_ in ids})

        found: dict[str, object] = {"schema": cost(federation, agree), "schema_words": sizes}
        for _ in range(3):
            updates = list(rng.standard_normal((sites, 1000)))
            found["round"] = cost(federation, partial(federation.aggregate, updates))
            found["scores"] = cost(federation, score)
    return found


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
