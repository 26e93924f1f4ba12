"""The command that uses a trained model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fl_chain.cli.common import Assignments


def predict(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or what a client's --out named.")
    ],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table, an .npz, an image or a folder of them.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The CSV; by default, standard output.")
    ] = None,
    last: Annotated[
        bool, typer.Option("--last", help="Use the last model, even if the run has a best one.")
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION", help="Makes the module, if RUN does not name that."
        ),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Write each example's id, prediction and probabilities as a CSV.

    --set takes data.decimal, data.encoding, data.sheet and data.columns, which say how FILE is
    written, and train.device. For a model that does not say them, it takes data.schema, task,
    train.outputs and seed.

    \b
    Example: fl-chain predict runs/example new_patients.csv --out predictions.csv
    """
    from fl_chain.config.loading import layers
    from fl_chain.files import write_stream
    from fl_chain.prediction.writing import check_out, csv_of

    if out:
        check_out(out, file)
    changes = {key: v for layer in layers(None, assignments or []) for key, v in layer.items()}

    from fl_chain.prediction.saved import predictions

    stdout = sys.stdout.buffer
    with redirect_stdout(sys.stderr):  # the model's own code may print
        lines = csv_of(predictions(run, file, model, last, changes))
        if out:
            write_stream(out.resolve(), lines)
        else:
            stdout.writelines(lines)
            stdout.flush()
