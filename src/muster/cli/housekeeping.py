"""`muster init`, `collect` and `clean`."""

from __future__ import annotations

from collections.abc import Sequence

import click

from muster.cli import options
from muster.record.errors import MusterError


@click.command()
@click.argument("file", default="job.yaml", type=click.Path(dir_okay=False))
@click.option("--schema", is_flag=True, help="Print the job file's JSON Schema instead, for an editor.")
def init(file: str, schema: bool) -> None:
    """Write a starter job file."""
    import json

    from muster.api import jobs

    if schema:
        return click.echo(json.dumps(jobs.schema(), indent=2))
    try:
        with open(file, "x", encoding="utf-8") as starter:
            starter.write(jobs.STARTER)
    except FileExistsError:
        raise MusterError(f"{file} already exists; name another file") from None
    return click.echo(f"wrote {file}; try `muster run {file} --on local`")


@click.command()
@click.argument("name", metavar="RUN", shell_complete=options.complete_run)
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False))
def collect(name: str, folder: str) -> None:
    """Copy a run's results and logs into a folder."""
    from pathlib import Path

    from muster.api import collecting

    count = len(collecting.collect([name], Path(folder)))
    click.echo(f"collected {count} run{'s' * (count > 1)} in {folder}")


@click.command()
@options.any_runs
@click.option("--older-than", metavar="AGE", default="30d", show_default=True, help="Since a run's end.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def clean(names: Sequence[str], older_than: str, dry_run: bool) -> None:
    """Remove old runs, or the named ones.

    Live runs, checkpoints and an `output` that the job chose are never removed.
    """
    from muster.api import control, jobs

    verb = "would remove" if dry_run else "removed"
    results = list(control.clean(names, jobs.seconds("--older-than", older_than), dry_run))
    for each in results:
        click.echo(f"{verb if each.removed else 'kept'} {each.id}" + (f": {each.note}" if each.note else ""))
    if not results:
        click.echo(f"no run is older than {older_than}")
