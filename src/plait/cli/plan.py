"""`plait plan`."""

from __future__ import annotations

import argparse
import json
import sys

from plait.cli.flags import add_options, options_from, positives, size
from plait.errors import ConfigError
from plait.sizes import format_size

# What `serve` measures for its steps, graphs and the driver comes to less than this.
_RESERVE_BYTES = 6 << 30
_H100_BYTES = 79 << 30


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("plan", help="sizes and choices, from config.json alone")
    add_options(parser, serving=True)
    parser.add_argument(
        "--lengths", type=positives, metavar="N,...", help="request lengths to count the room for"
    )
    parser.add_argument(
        "--gpu-memory",
        type=size,
        default=_H100_BYTES,
        metavar="SIZE",
        help="the GPU to size for, without --cache-memory (default: 79GiB, an H100)",
    )
    parser.add_argument("--json", action="store_true", help="one JSON object on stdout")
    parser.set_defaults(run=_plan)


def _plan(args: argparse.Namespace) -> None:
    options = options_from(args, log=False)
    from plait.cache import CacheManager
    from plait.config import settings
    from plait.config.checkpoint import Checkpoint
    from plait.config.pools import capped_budget
    from plait.config.sizing import report, sizing, sizing_lines
    from plait.frontend.defaults import Defaults
    from plait.models.loading import has_mtp_head
    from plait.runtime.design import design_engine
    from plait.runtime.state_logs import log_bytes

    checkpoint = Checkpoint.open(args.model, options)
    # Only for its checks, which `serve` would make too.
    Defaults.of(checkpoint, options)
    design = design_engine(checkpoint, options, sizing_only=True)
    device, reasons, weight_bytes = (
        design.precision.device,
        design.reasons,
        max(rank.weight_bytes for rank in design.ranks),
    )
    if not options.speculate and has_mtp_head(design.decoder, checkpoint):
        reasons.choose("speculate", None, "off", "it has an MTP head, so try --speculate mtp")
    ram_bytes = settings.usable_ram_bytes() // len(design.ranks)
    budget_bytes = settings.resolve_budget(
        options, device, options.cache_memory or ram_bytes, reasons
    )
    if device == "cuda" and not options.cache_memory:
        usable_bytes = int(args.gpu_memory * (options.gpu_fraction or 1))
        speculation, rows = design.settings.speculation, design.settings.limits.num_rows
        width = speculation.width if speculation else 1
        step_bytes = _RESERVE_BYTES + log_bytes(design.part(0), rows, width, args.gpu_memory)
        budget_bytes = max(0, usable_bytes - weight_bytes - step_bytes)
        why = f"a GPU of {format_size(args.gpu_memory)}, less weights and about "
        why += f"{step_bytes / 2**30:.0f} GiB for steps"
        why = f"{options.gpu_fraction:g} of {why}" if options.gpu_fraction else why
        if options.cache_fraction:
            budget_bytes = int(budget_bytes * options.cache_fraction)
            why = f"{options.cache_fraction:g} of what is left of {why}"
        why += "" if budget_bytes else ": the weights do not fit; see --gpu-memory"
        reasons.choose("cache_memory", None, budget_bytes, why)
    elif device == "cuda" and budget_bytes + weight_bytes > args.gpu_memory:
        why = f"as given; with the weights, more than a GPU of {format_size(args.gpu_memory)} holds"
        reasons.choose("cache_memory", None, budget_bytes, why)
    settings.resolve_lower_budgets(options, sys.maxsize, sys.maxsize, reasons)
    unit = settings.usual_granularity_bytes(device)
    limits = design.settings.limits
    budget_bytes = capped_budget(options, design.widest, limits, budget_bytes, unit, reasons)
    try:
        cache = design.make_cache(options, budget_bytes, unit)
    except ConfigError:
        if budget_bytes:
            raise
        cache = CacheManager(design.spec, 0, unit)
    found = sizing(cache, limits, design.sizes, reasons, args.lengths) | report(options, reasons)
    print(*sizing_lines(found), sep="\n", file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps({"model": args.model} | found))
