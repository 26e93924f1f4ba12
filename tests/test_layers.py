"""The layout of docs/development.md: which folder may import which."""

import ast
import subprocess
import sys

import pytest

from tools.artifacts import ROOT

# A folder imports only from those before it.
LAYERS = [
    *("errors", "assets", "sharing", "files", "keystore", "runs", "scores", "curves"),
    *("protocol", "tallies", "model_files", "chain", "config"),
    *("learning", "watermark", "training", "prediction", "node", "network", "deployment"),
    *("explorer", "lab", "simulation", "experiments", "cli"),
]
TRAINING = {"learning", "watermark", "training", "prediction", "torch"}
# Beyond that, these must not import those.
FORBIDDEN = {
    **dict.fromkeys(LAYERS[: LAYERS.index("learning")], TRAINING),
    **dict.fromkeys(["node", "network", "explorer"], TRAINING),
    "lab": {"node", "network", "deployment", "explorer"},
    "simulation": {"network", "deployment", "explorer"},
    **dict.fromkeys(
        ["protocol", "tallies"], frozenset({*TRAINING, "files", "keystore", "runs", "assets"})
    ),
}


def imports():
    """Each import as its file, that file's layer, and the layer or the package that it names."""
    for path in sorted((ROOT / "fl_chain").rglob("*.py")):
        layer = path.relative_to(ROOT / "fl_chain").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and layer != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in node.names:
                    yield path, layer, (prefix + name.name).removeprefix("fl_chain.").split(".")[0]


def test_every_folder_has_its_place():
    found = {path.stem for path in (ROOT / "fl_chain").glob("[a-z]*")} - {"py"}
    assert found == set(LAYERS)


def test_no_import_runs_the_wrong_way():
    wrong = [
        f"{path} imports {name}"
        for path, layer, name in imports()
        if name in LAYERS[LAYERS.index(layer) + 1 :] or name in FORBIDDEN.get(layer, ())
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [("edge_service", {"lab", "simulation", *TRAINING}), ("client_service", {"lab", "simulation"})],
)
def test_a_party_loads_only_what_it_needs(program, unwanted):
    code = f"import sys, fl_chain.cli, fl_chain.deployment.{program}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = {name.removeprefix("fl_chain.").split(".")[0] for name in modules}
    assert "node" in loaded
    assert loaded & unwanted == set()
