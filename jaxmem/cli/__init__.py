"""The command line. Each command parses its arguments, calls the library and prints the result."""

import errno
import os
import sys

import typer

from jaxmem.cli import artifacts, bank, bank_files, capacity, extras, genmem, imports, memex, run, search, serve, sweep
from jaxmem.cli.examples import add_examples
from jaxmem.cli.paths import add_path_validation
from jaxmem.cli.terminal import escape_control_characters
from jaxmem.errors import InputError

app = typer.Typer(
    help="Train, search and serve agent memory that a language model retrieves by generating semantic IDs (SIDs).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run.run_recipe)
app.command("plan")(capacity.plan_capacity)
app.command("doctor")(capacity.check_devices)
app.command("extras")(extras.print_extras)
app.command("search")(search.search_memory)
app.command("serve")(serve.serve_memory)
app.command("export")(artifacts.export_run)
app.command("report")(artifacts.report_run)
app.command("evolve")(genmem.evolve_run)
app.command("eval")(genmem.evaluate_run)
app.command("sweep")(sweep.sweep_codebooks)
app.command("horizons")(memex.sweep_horizons)
app.command("convert")(imports.convert_files)
bank.app.command("build")(run.build_bank)
bank.app.command("add")(run.add_experiences)
bank.app.command("import")(imports.import_bank)
bank.app.command("export")(bank_files.export_bank)
bank.app.command("backup")(bank_files.back_up_bank)
bank.app.command("check")(bank_files.check_bank)
app.add_typer(bank.app, name="bank")
add_examples(app)
add_path_validation(app)
add_path_validation(bank.app)


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app(prog_name="jaxmem")
    except InputError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        _exit_with_error(f"{error.filename or 'a file could not be written'}: {error.strerror}")


def _exit_with_error(message: str) -> None:
    typer.echo(f"error: {escape_control_characters(' '.join(message.splitlines()))}", err=True)
    sys.exit(2)
