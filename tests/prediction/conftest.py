import csv

import numpy as np
import pytest

from tests.commands import command, settings


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    """A table in which age decides the outcome, and the stay's length in hours."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "patients.csv"
    ages, wards = rng.integers(20, 90, 300), rng.choice(["east", "west"], 300)
    rows = (
        [f"00{n}", age, ward, "ill" if age > 55 else "well", 500 + 10 * age]
        for n, (age, ward) in enumerate(zip(ages, wards, strict=True))
    )
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "age", "ward", "outcome", "hours"], *rows])
    return path


@pytest.fixture(scope="session")
def trained(patients):
    """The folder of a run of `fl-chain simulate` on the patients, to read only."""
    given = settings(data__source=patients, data__label="outcome", data__ignore="hours")
    given += settings(clients=3, rounds=8, private=False, train__batch=8)
    assert command("simulate", "--out", patients.with_name("run"), *given)[0] == 0
    return patients.with_name("run")
