"""A folder imports only from those above it."""

import ast

from tools.artifacts import ROOT

LAYERS = [
    "errors",
    "assets",
    "sharing",
    "files",
    "protocol",
    "chain",
    "learning",
    "watermark",
    "node",
]
LAYERS += ["network", "lab", "simulation", "deployment", "explorer", "papers", "cli"]
WITHOUT_TORCH = [*LAYERS[: LAYERS.index("learning")], "node", "network"]


def imports():
    for path in sorted((ROOT / "fl_chain").rglob("*.py")):
        layer = path.relative_to(ROOT / "fl_chain").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and layer != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, layer, (prefix + name.name).split(".")) for name in node.names)


def test_no_import_runs_the_wrong_way():
    wrong = [
        f"{path} imports {name[1]}"
        for path, layer, name in imports()
        if name[0] == "fl_chain" and LAYERS.index(name[1]) > LAYERS.index(layer)
    ]
    assert wrong == []


def test_an_edge_needs_no_torch():
    heavy = (["torch"], ["fl_chain", "learning"], ["fl_chain", "watermark"])
    lean = ((path, name) for path, layer, name in imports() if layer in WITHOUT_TORCH)
    assert [path for path, name in lean if name[:1] in heavy or name[:2] in heavy] == []
