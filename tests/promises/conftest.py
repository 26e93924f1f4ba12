import pytest

from fl_chain import LocalFederation

pytest.register_assert_rewrite("tests.promises.checks")


@pytest.fixture
def federation():
    """Eight clients with f = 2, and five edges with t = e = 1."""
    with LocalFederation(clients=8) as federation:
        yield federation


@pytest.fixture
def updates(rng):
    return list(1 + rng.standard_normal((8, 50)))


@pytest.fixture
def sealed():
    """The same federation, with sealed rounds."""
    with LocalFederation(clients=8, distances="sealed") as federation:
        yield federation
