"""`plait bench`."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING

from plait.cli.flags import add_options, options_from, positive, positives

if TYPE_CHECKING:
    from plait.bench.report import Report


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    bench = commands.add_parser("bench", help="measure speed")
    kinds = bench.add_subparsers(metavar="BENCHMARK", required=True)

    engine = kinds.add_parser("engine", help="whole steps against the hardware's floor")
    add_options(engine)
    engine.add_argument("--batch-size", type=positives, default=[1, 64], metavar="N,...")
    engine.add_argument("--context", type=positive, default=2048, help="tokens before decoding")
    engine.add_argument("--steps", type=positive, default=128, help="decode steps to time")
    engine.add_argument("--prefill", type=positives, default=[8192], metavar="N,...")
    engine.set_defaults(run=_engine)

    scheduler = kinds.add_parser("scheduler", help="CPU time of scheduler and cache, with no model")
    scheduler.add_argument("--batch-size", type=positives, default=[256], metavar="N,...")
    scheduler.add_argument("--context", type=positive, default=2048, help="tokens before decoding")
    scheduler.add_argument("--steps", type=positive, default=2048, help="decode steps to time")
    scheduler.set_defaults(run=_scheduler)

    reuse = kinds.add_parser("reuse", help="first tokens from each tier, and the cost of misses")
    add_options(reuse)
    reuse.add_argument("--prefix", type=positive, default=32768, help="tokens that hit")
    reuse.add_argument("--requests", type=positive, default=96, help="in each run of misses")
    reuse.set_defaults(run=_reuse)

    for parser in (engine, scheduler, reuse):
        parser.add_argument("--json", action="store_true", help="one JSON object on stdout")


def _print(report: Report, args: argparse.Namespace) -> None:
    from plait.bench.report import as_text

    print(as_text(report), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report))


def _engine(args: argparse.Namespace) -> None:
    options = options_from(args)
    from plait.bench.engine import measure

    _print(
        measure(args.model, options, args.batch_size, args.context, args.steps, args.prefill), args
    )


def _scheduler(args: argparse.Namespace) -> None:
    from plait.bench.scheduler import measure

    _print(measure(args.batch_size, args.context, args.steps), args)


def _reuse(args: argparse.Namespace) -> None:
    options = options_from(args)
    from plait.bench.reuse import measure

    _print(measure(args.model, options, args.prefix, args.requests), args)
