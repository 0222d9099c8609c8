"""The `stepstats` command: the list of commands, and the one place where errors become exits."""

import atexit
import gc
import io
import os
import sys

import click

from stepstats.cli import diff, files, fit, history, plan, query, questions, ranks, record, roofline
from stepstats.cli.common import tell
from stepstats.cli.parsing import Command
from stepstats.errors import StepstatsError

_LIBRARY_SETTINGS = {
    # We multiply no large matrices, and NumPy's threads for that spin for a while as they start.
    "OPENBLAS_NUM_THREADS": "1",
    # Polars' allocator then gives freed memory back in one stage, and not in two.
    "_RJEM_MALLOC_CONF": "muzzy_decay_ms:0",
}


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrder, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name="stepstats", message="stepstats %(version)s", help="Print the version."
)
def app() -> None:
    """Where a machine-learning step's time and memory went."""


app.add_command(record.Command(record.record))
for command in (
    questions.summary,
    questions.top,
    questions.memory,
    questions.path,
    questions.whatif,
    roofline.roofline,
    history.history,
    diff.diff,
    fit.fit,
    plan.plan,
    ranks.ranks,
    query.query,
    files.report,
    files.convert,
):
    app.add_command(Command(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="replace")
    # A job that `record` starts must find its environment as it was.
    if sys.argv[1:2] != ["record"]:
        for name, value in _LIBRARY_SETTINGS.items():
            os.environ.setdefault(name, value)
    # Our own commands make few cycles, and collecting would take a tenth of a short one's time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="stepstats")
    except StepstatsError as error:
        tell(str(error))
        sys.exit(2)
    except OSError as error:
        tell(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
