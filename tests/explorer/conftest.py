import shutil

import pytest
from playwright.sync_api import sync_playwright
from torch import nn

from fl_chain.simulation.federation import LocalFederation
from tests.explorer.tallied import record_hospitals
from tests.learning.toys import train
from tests.promises.hostile import LyingEdge, turn

MARKUP = "<img src=x onerror=alert(1)>&amp;"


def record(tmp_path_factory, **settings):
    """A run with two sign-flippers, in which edge 3 lies."""
    folder, publish = tmp_path_factory.mktemp("runs") / MARKUP, LocalFederation.publish

    def with_a_liar(federation, *models):
        publish(federation, *models)
        turn(federation.edges[3], LyingEdge)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFederation, "publish", with_a_liar)
        attack = {"name": "sign-flip", "fraction": 0.25}
        return train(
            lambda: nn.Linear(6, 4), rounds=3, private=True, out=folder, attack=attack, **settings
        )


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    return record(tmp_path_factory)


@pytest.fixture(scope="session")
def recorded_sealed(tmp_path_factory):
    return record(tmp_path_factory, distances="sealed")


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    return record_hospitals(tmp_path_factory.mktemp("hospitals"))


@pytest.fixture
def validated(hospitals, tmp_path):
    """That run's folder, without its keys."""
    secrets = shutil.ignore_patterns("secrets")
    return shutil.copytree(hospitals.folder, tmp_path / "validated", ignore=secrets)


@pytest.fixture
def sealed(recorded_sealed, tmp_path):
    """A sealed run's folder, with its viewing keys."""
    return shutil.copytree(recorded_sealed.folder, tmp_path / "sealed")


@pytest.fixture
def keyless(sealed):
    """That folder, as it would be handed to others."""
    shutil.rmtree(sealed / "secrets")
    return sealed


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


@pytest.fixture
def page(browser):
    """Fails the test if a page asks another host for anything, or breaks its own policy."""
    page, trouble = browser.new_page(), []
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or trouble.append(r.url))
    page.on("console", lambda message: "404" in message.text or trouble.append(message.text))
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded.folder, tmp_path / "run")
