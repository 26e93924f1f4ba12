"""Comparisons of what a release stored or reported with what the current code makes of it."""

import runpy

import safetensors.torch
import torch


def narrowed(found, stored):
    """`found` with only the keys that `stored` has, at any depth: later releases may add keys."""
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: narrowed(found[key], stored[key]) for key in stored if key in found}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return list(map(narrowed, found, stored))
    return found


def assert_reports(found, stored):
    assert narrowed(found, stored) == stored


def contents(folder):
    """The bytes of each file in a folder that must not be empty."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files
    return files


def loaded(root, path, model):
    """A model file in the user's own module, as `expected.json` describes that under `model`."""
    make, features, classes = model["module"]
    module = runpy.run_path(str(root / "user.py"))[make](features, classes)
    module.load_state_dict(safetensors.torch.load_file(path))
    return module.eval()


def assert_answers(root, path, model):
    outputs = loaded(root, path, model)(torch.eye(2, model["module"][1]))
    torch.testing.assert_close(outputs, torch.tensor(model["outputs"]), rtol=1e-4, atol=1e-4)


def assert_shows_transactions(explorer, transactions):
    """Each page names its call and its events, which it can only by decoding them."""
    assert transactions
    for digest, names in transactions.items():
        page = explorer.page(f"/tx/{digest}")
        assert [name for name in (digest, *names) if name not in page] == []
