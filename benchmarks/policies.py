"""Hit rate of the default policy minus LRU's, in points, on synthetic traffic of several shapes.

Usage: python benchmarks/policies.py [REQUESTS]
"""

import sys
from pathlib import Path

from tabulate import tabulate

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import traffic

CASES = {
    "hybrid, 2 GiB": (traffic.HYBRID, 2),
    "8 GiB": (traffic.HYBRID, 8),
    "32 GiB": (traffic.HYBRID, 32),
    "attention only, 3 GiB": (traffic.ATTENTION, 3),
    "12 GiB": (traffic.ATTENTION, 12),
}


def cell(turns, spec, gib):
    value, lru = (traffic.hit_percent(traffic.run(turns, gib, e, spec)) for e in ("value", "lru"))
    return f"{value:.1f} ({value - lru:+.1f})"


if __name__ == "__main__":
    count, rows = int(sys.argv[1]) if sys.argv[1:] else 2000, []
    for shape in traffic.SHAPES:
        turns = shape(count, seed=10)
        rows.append([shape.__name__, *(cell(turns, *case) for case in CASES.values())])
    print(tabulate(rows, ["traffic", *CASES], "github"))
