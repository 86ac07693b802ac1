"""`muster hosts`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from muster.cli import options
from muster.cli.output import print_json, table
from muster.record.hostlist import ranges

if TYPE_CHECKING:
    from muster.api.hosts import Row


@click.command()
@click.option("--on", metavar="CLUSTER", help="local, ssh:HOSTS, or a cluster's name.")
@options.as_json
def hosts(on: str | None, as_json: bool) -> None:
    """Show which GPUs are free, and which runs hold the rest.

    Exits 1 if a host cannot be asked.
    """
    from muster.api.hosts import hosts

    rows = hosts(on)
    if as_json:
        print_json(map(vars, rows))
    else:
        click.echo(table(["HOST", "GPUS", "MODEL", "STATE", "NOTE"], _lines(rows)))
        free, count = sum(row.state == "free" for row in rows), sum(row.gpu is not None for row in rows)
        click.echo(f"\n{free} of {count} GPUs free")
        if waiting := dict.fromkeys(run for row in rows for run in row.waiting):
            click.echo(f"waiting: {', '.join(waiting)}")
    sys.exit(1 if any(row.error for row in rows) else 0)


def _lines(rows: list[Row]) -> Iterator[list[str | None]]:
    """Neighbouring GPUs that stand alike share a line."""
    for (host, *rest), alike in itertools.groupby(rows, lambda r: (r.host, r.model, r.state, _note(r))):
        names = [row.gpu for row in alike if row.gpu]
        yield [host, ranges(names) if all(map(str.isdecimal, names)) else ",".join(names), *rest]


def _note(row: Row) -> str | None:
    if row.state == "filled":
        return f"another process uses {(row.memory_used or 0) >> 20} MiB"
    if row.state == "reserved":
        return f"for {row.waiting[0]}"
    return row.error or ", ".join(row.runs)
