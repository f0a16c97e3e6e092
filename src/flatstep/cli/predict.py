"""``flatstep predict``."""

__lazy_modules__ = ["flatstep.experiments.inference"]

from pathlib import Path

from flatstep.cli.console import output, print_table
from flatstep.experiments.inference import predict as prediction


def predict(
    run: Path,
    /,
    *paths: Path,
    out: Path | None = None,
    model: str | None = None,
    best: bool = False,
    device: str | None = None,
) -> int:
    """Classify images with the model of a finished run.

    Args:
        run: The run directory, or a method's directory in a sweep.
        paths: Image files, directories to search recursively for images, or .npz files.
        out: A CSV file for the columns path, class and probability. Without it, they are printed.
        model: The module:factory of your own model. It is required for such a run, because
            flatstep does not import a module that only the run directory names.
        best: Use the weights of the best validation epoch instead of those of the last epoch.
        device: A torch device, such as cpu or cuda:1. The default is the available accelerator,
            otherwise the CPU.
    """
    predictions = prediction.predict(run, paths, out, model=model, best=best, device=device)
    if out:
        output.print(f"Wrote {len(predictions):,} predictions to {out}")
    else:
        rows = ((path, name, f"{probability:.3f}") for path, name, probability in predictions)
        print_table(prediction.COLUMNS, rows)
    return 0
