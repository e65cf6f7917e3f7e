"""The options with which a subcommand selects runs, such as `--workflow` and `--since`."""

from argparse import ArgumentParser
from typing import Any

from django_durable.durations import fixed_duration
from django_durable.features.repairs import bulk
from django_durable.presentation.terminal import add_label_option
from django_durable.runs.run_model import Run, RunQuerySet

_FILTERS = ("workflow", "status", "failed_at", "error", "since", "labels")


def add_to(sub: ArgumentParser) -> None:
    """Add the options to a subcommand's parser."""
    sub.add_argument("--workflow", metavar="NAME", help="Runs of this workflow.")
    sub.add_argument("--status", type=str.lower, choices=Run.Status.values, help="Runs with this status.")
    sub.add_argument("--failed-at", metavar="STEP", help="Runs that this step failed.")
    sub.add_argument("--error", metavar="TEXT", help="Runs whose error contains this.")
    sub.add_argument("--since", metavar="D", help='Runs that started or ended within this time, such as "2h".')
    add_label_option(sub)


def given_in(options: dict[str, Any]) -> dict[str, Any]:
    """Return the filters that were given, from among all of a command's options."""
    return {name: options[name] for name in _FILTERS if options[name] is not None}


def select(given: dict[str, Any]) -> RunQuerySet:
    """Return the runs that match the filters from `given_in`."""
    filters = dict(given)
    if "since" in filters:
        filters["since"] = fixed_duration(filters["since"])
    return bulk.select(**filters)
