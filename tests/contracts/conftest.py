import brownie
import pytest

from tests.contracts.table import Table


@pytest.fixture
def table(rng):
    """Six clients with f = 1, and five edges with t = e = 1."""
    return Table(rng, brownie.MultiKrum)
