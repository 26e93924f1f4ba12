"""Holds a deployment's private figures against those of the pooled rows, as only an example can.
Run it in the folder where deploy.sh ran; it needs scikit-learn."""

import json
import tomllib
from pathlib import Path

import torch
from safetensors.torch import load_file
from sklearn import metrics

import fl_chain
from fl_chain.config.settings import DEFAULT_VALIDATION
from fl_chain.learning.data.schema import Number
from fl_chain.learning.examples import DatasetExamples
from fl_chain.learning.models import mlp
from fl_chain.training.validation import held_back


def main() -> None:
    federation = tomllib.loads(Path("federation.toml").read_text())
    tables = [f"sites/{client['name']}.csv" for client in federation["client"]]
    out = Path("out", Path(tables[0]).stem)
    data = fl_chain.load_data(tables, holdout=0, schema=out / "schema.json")
    pooled = fl_chain.load_data(tables, holdout=0, label=federation["schema"]["label"])
    assert data.schema
    assert pooled.schema
    features = {feature.name: feature for feature in pooled.schema.features or ()}
    for own in data.schema.features or ():
        if isinstance(own, Number) and isinstance(exact := features[own.name], Number):
            print(
                f"{own.name}: agreed {own.mean:g} ± {own.scale:g}, "
                f"pooled {exact.mean:g} ± {exact.scale:g}"
            )

    seed, fraction = federation.get("seed", 0), federation.get("validation", DEFAULT_VALIDATION)
    held = [
        held_back(DatasetExamples(own, ""), fraction, data.schema, [seed, site])[1][:]
        for site, own in enumerate(data.clients)
    ]
    inputs, labels = map(torch.cat, zip(*held, strict=True))
    print(f"{len(labels)} rows are kept back, {int(labels.sum())} of them of the second class")
    scored = json.loads(Path("status.json").read_text())["validation"]
    best = [entry for entry in scored if entry["is_best"]][-1]
    for name, entry in (("best", best), ("model", scored[-1])):
        model = mlp(data.schema.input_shape, 2)
        model.load_state_dict(load_file(out / f"{name}.safetensors"))
        risks = model(inputs).softmax(1)[:, 1].detach()
        for score, plain in (
            ("auc", metrics.roc_auc_score),
            ("average_precision", metrics.average_precision_score),
        ):
            if (shown := entry["scores"][score]) is not None:  # precision needs a rare class
                print(
                    f"{name}.safetensors, number {entry['model']}: {score} "
                    f"{shown:.5f} in status, {plain(labels, risks):.5f} pooled"
                )


if __name__ == "__main__":
    main()
