"""`plait bench layers`."""

import argparse
import os
from pathlib import Path

from plait.bench.layers.cases import sweep
from plait.bench.plots import check_plot
from plait.bench.report import Report
from plait.cli.flags import add_options, counts, options_from, positives
from plait.errors import ConfigError

# Batch sizes, new tokens and cached tokens.
_DEFAULTS = {"GEN": ([64], [1], [2048]), "CTX": ([1], [2048], [0])}
_MANAGER_KEY = "kv_cache_config.use_kv_cache_manager_v2"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layer-indices", type=counts, required=True, metavar="N,...", help="from 0")
    add(
        "--run-type",
        type=str.upper,
        choices=list(_DEFAULTS),
        default="GEN",
        help="a decode step (GEN, the default) or a prefill (CTX)",
    )
    axes = {
        "--batch-size": (positives, "requests"),
        "--seq-len-q": (positives, "new tokens of each; in GEN, all but one are drafts"),
        "--seq-len-kv-cache": (counts, "tokens that each has cached"),
    }
    for (flag, (parse, about)), gen, ctx in zip(axes.items(), *_DEFAULTS.values(), strict=True):
        text = f"{about} (default: {gen[0]} in GEN, {ctx[0]} in CTX)"
        add(flag, type=parse, metavar="N,...", help=text)
    add(
        "--use-kv-cache-manager-v2",
        action=argparse.BooleanOptionalAction,
        help="as TensorRT-LLM's key: elastic pools, or fixed ones",
    )
    add("--plot", type=Path, metavar="FILE", help="draw each kernel beside its floor")
    add("--trace", type=Path, metavar="FILE", help="write a profiler trace of the largest case")
    add_options(parser, without=("avg_seq_len",))


def run(args: argparse.Namespace) -> Report:
    given = args.batch_size, args.seq_len_q, args.seq_len_kv_cache
    axes = (own or usual for own, usual in zip(given, _DEFAULTS[args.run_type], strict=True))
    cases, manager = sweep(args.run_type == "GEN", *axes), args.use_kv_cache_manager_v2
    options = options_from(args, None if manager is None else {_MANAGER_KEY: manager})
    if args.plot:
        check_plot(args.plot)
    if args.trace:
        _check_trace(args.trace)
    from plait.bench.layers.chart import draw
    from plait.bench.layers.measure import measure

    report = measure(args.model, options, sorted(set(args.layer_indices)), cases, args.trace)
    if args.plot:
        draw(report, args.plot)
    return report


def _check_trace(file: Path) -> None:
    """The profiler only logs a failure to write, and does so at the very end."""
    if not file.parent.is_dir():
        raise ConfigError(f"--trace cannot write to {file}: there is no folder {file.parent}.")
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        why = "it is a folder" if file.is_dir() else "permission denied"
        raise ConfigError(f"--trace cannot write to {file}: {why}.")
