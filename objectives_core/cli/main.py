"""The commands. Each imports its libraries when it runs, so that `--help` answers at once."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from objectives_core.cli.options import Command, WarningOfRepeats, check_flags, flags_of, print_once
from objectives_core.config import settings
from objectives_core.errors import (
    TrainingError,
    UsageError,
    hint_for_foreign_name,
    plain_os_errors,
    printable,
)

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def _kind_option(text: str, *kinds: str) -> Callable[[Command], Command]:
    """Make a --kind flag, whose default is the first of `kinds`."""
    text += f" Default: {kinds[0]}."
    return click.option("--kind", type=click.Choice(kinds), default=kinds[0], help=text)


class _Commands(click.Group):
    command_class = WarningOfRepeats

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with plain_os_errors():
                return super().invoke(ctx)
        except click.NoSuchOption as error:
            if hint := hint_for_foreign_name(error.option_name):
                raise click.UsageError(f"There is no flag {error.option_name}. {hint}") from None
            raise
        except (UsageError, TrainingError) as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, UsageError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="objectives-core")
def cli() -> None:
    """Post-train a language model with an objective chosen by name or file."""


@cli.command()
@click.argument("name", required=False)
@flags_of(settings.TrainSettings)
def train(name: str | None, **flags: Any) -> None:
    """Train a model with the objective NAME.

    NAME is an installed objective, a file such as ./my_loss.py or ./my_loss.py:MyLoss, or a sum
    such as "first + 0.2*second".
    """
    values = check_flags(flags, settings.TrainSettings)
    from objectives_core import api

    api.train_command(name, values)


@cli.command("eval")
@click.argument("name", required=False)
@flags_of(settings.EvalSettings)
@_as_json
def evaluate(name: str | None, as_json: bool, **flags: Any) -> None:
    """Compute the loss and metrics of NAME, with no update."""
    values = check_flags(flags, settings.EvalSettings)
    from objectives_core import api
    from objectives_core.checkpoint.run_dir import to_json

    results = api.evaluate(name, **values)
    width = max(map(len, results))
    lines = (f"{key:{width}}  {value:.6g}" for key, value in results.items())
    print_once(to_json(results) if as_json else "\n".join(lines))


@cli.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@flags_of(settings.TrainSettings)
@_as_json
def compare(names: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Train each NAME on the same rows and seed, and measure all on the same held-out rows.

    A list such as --set beta=0.1,0.5 makes a run for each value.
    """
    values = check_flags(flags, settings.TrainSettings)
    from objectives_core.checkpoint.run_log import as_rows
    from objectives_core.cli.describe import render_table
    from objectives_core.tools.compare import run_comparison

    results = run_comparison(names, **values)
    print_once(json.dumps(results) if as_json else printable(render_table(as_rows(results))))


@cli.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--output", metavar="FILE", help="Default: report.html, in DIR if there is one.")
def report(folders: tuple[str, ...], output: str | None) -> None:
    """Write one HTML page about runs. Each DIR is a run, or holds some."""
    from objectives_core.checkpoint.run_log import find_runs, read_comparison
    from objectives_core.tools.report import write_page

    home = Path(os.path.expanduser(folders[0] if len(folders) == 1 else "."))
    path = Path(os.path.expanduser(output)) if output else home / "report.html"
    write_page(path, find_runs(folders), read_comparison(home) if len(folders) == 1 else [])
    click.echo(path)


@cli.command()
@flags_of(settings.GenerateSettings)
def generate(**flags: Any) -> None:
    """Print a model's reply, written with its objective's sampler if that has one."""
    from objectives_core.tools.generate import generate as generate_reply

    reply = generate_reply(**check_flags(flags, settings.GenerateSettings))
    click.echo(printable(reply) if sys.stdout.isatty() else reply)


@cli.command()
@click.argument("run")
@click.option("--output", metavar="DIR", required=True, help="A new folder for the merged model.")
@click.option("--base", metavar="MODEL", help="Weights to merge into. Default: the adapter's base.")
@click.option(
    "--save-precision",
    type=click.Choice(["fp32", "bf16"]),
    help="The dtype of the merged model. Default: that of the base's files.",
)
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model.")
def merge(run: str, **flags: Any) -> None:
    """Merge the adapter in RUN into its base's original weights, and save a full model.

    RUN is a run folder, or any peft adapter's folder or hub name.
    """
    from objectives_core.tools.merge import merge_run

    click.echo(merge_run(run, **flags))


@cli.command()
@click.argument("name")
@_kind_option("The starting point.", "preference", "token", "distillation", "online", "environment")
def new(name: str, kind: str) -> None:
    """Write a package with a working objective or environment NAME, in the folder ./NAME."""
    from objectives_core.cli.scaffold import write_package

    folder = write_package(name, kind)
    then = "list --kind environment" if kind == "environment" else f"check {name}"
    click.echo(f"Wrote ./{folder}. Next:\n  pip install -e ./{folder}\n  objectives {then}")


@cli.command()
@click.argument("name")
@click.option("--set", "changes", multiple=True, metavar="NAME=VALUE", help="A hyperparameter.")
@click.option("--data", metavar="FILE", help="Rows to use. Default: made from the schema.")
@_as_json
def check(name: str, changes: tuple[str, ...], data: str | None, as_json: bool) -> None:
    """Test the objective NAME on a tiny model, offline. Exits 1 if a check fails."""
    from objectives_core import registry
    from objectives_core.cli.check import render_result, run_checks

    objective = registry.resolve(name, settings.ModelSettings.of(model=None, set=changes).set)
    results: list[dict[str, Any]] = []
    for result in run_checks(objective, data):
        if not as_json:
            click.echo(render_result(result, results))
        results.append(result)
    passed = sum(result["passed"] for result in results)
    waived = sum(result["waived"] for result in results)
    summary = f"{objective.name}: {passed - waived} of {len(results)} checks passed"
    summary += f", {waived} waived." if waived else "."
    click.echo(json.dumps(results, indent=2) if as_json else summary)
    sys.exit(0 if passed == len(results) else 1)


@cli.command("list")
@_kind_option(
    "What to list.",
    "objective",
    "reward",
    "callback",
    "environment",
    "sampler",
    "backend",
    "dialect",
)
@_as_json
def list_objectives(kind: str, as_json: bool) -> None:
    """List what the installed plugins offer."""
    from objectives_core.cli.describe import list_entries, render_listing

    summaries = list_entries(kind)
    click.echo(json.dumps(summaries, indent=2) if as_json else render_listing(summaries))


@cli.command()
@click.argument("name")
@_as_json
def describe(name: str, as_json: bool) -> None:
    """Show the data, models and hyperparameters of NAME."""
    from objectives_core.cli.describe import describe_objective, render_description

    description = describe_objective(name)
    click.echo(json.dumps(description, indent=2) if as_json else render_description(description))


@cli.command()
@click.argument("name", required=False)
@flags_of(settings.DataSettings)
@click.option("--rows", type=click.IntRange(1), default=3, metavar="N", help="Default: 3.")
@_as_json
def preview(name: str | None, rows: int, as_json: bool, **flags: Any) -> None:
    """Show the first rows as tokens, with the scored ones marked."""
    values = check_flags(flags, settings.DataSettings)
    from objectives_core.cli.preview import build_preview, render_preview

    sample = build_preview(name, values, rows)
    click.echo(json.dumps(sample) if as_json else render_preview(sample))


@cli.command()
@click.option("--clear", is_flag=True, help="Delete what is cached. It is rebuilt when needed.")
def cache(clear: bool) -> None:
    """Show the size of the cache of tokens and reference log-probs."""
    from objectives_core.data.cache_size import clear_cache, describe_cache

    click.echo(printable(clear_cache() if clear else describe_cache()))


def main() -> None:
    # The libraries' own bars would interleave with ours. Downloads keep theirs on a terminal.
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    cli(prog_name="objectives")
