"""The ``flatstep`` command. Its modules import torch lazily, so that ``--help`` is fast."""

import io
import logging
import os
import sys
import traceback
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from flatstep.cli.console import ConsoleLogHandler, error_output
from flatstep.cli.error_hints import format_cli_error
from flatstep.cli.predict import predict
from flatstep.cli.probe import probe
from flatstep.cli.report import report
from flatstep.cli.reproduce import reproduce
from flatstep.cli.sweep import sweep
from flatstep.cli.table3 import table3
from flatstep.cli.train import train
from flatstep.errors import InputError
from flatstep.experiments.allocator import configure_allocator
from flatstep.experiments.text import redact_passwords

app = App(
    name="flatstep",
    help="Train with optimizers that evaluate the gradient at a perturbed point.",
    version=lambda: version("flatstep"),
    default_parameter=Parameter(negative=()),
    help_format="restructuredtext",
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
app.command(train)
app.command(predict)
app.command(probe)
app.command(sweep)
app.command(report)
app.command(reproduce)
app["reproduce"].command(table3, name="table3")


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default ``sys.argv``, and exit the process.

    The exit status is 0 for success, 1 for divergence, 2 for invalid input, 3 for any other
    exception and 130 after Ctrl-C.
    """
    configure_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe's encoding may not cover all of Unicode
    logger = logging.getLogger("flatstep")
    logger.handlers, logger.propagate = [ConsoleLogHandler()], False
    logger.setLevel(logging.INFO)
    try:
        status = app(arguments, exit_on_error=False, print_error=False)
    except (CycloptsError, InputError, OSError) as error:
        message = format_cli_error(error) if isinstance(error, CycloptsError) else error
        error_output.print(redact_passwords(f"Error: {message}", require_scheme=False), style="red")
        status = 2
    except KeyboardInterrupt:
        error_output.print("Interrupted. Repeat the command to resume from the last checkpoint.")
        status = 130
    except Exception:  # Python's default exit status, 1, would indicate divergence
        error_output.print(traceback.format_exc().rstrip())
        status = 3
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Skip interpreter shutdown, during which a gloo thread that frees tensors can abort.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status or 0)
    sys.exit(status)
