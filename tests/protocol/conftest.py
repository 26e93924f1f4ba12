import pytest

from tests.protocol.parties import Parties


@pytest.fixture
def parties():
    return Parties()
