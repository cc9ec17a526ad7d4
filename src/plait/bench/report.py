"""A benchmark's result: plain values and tables, the same in JSON and as text."""

from typing import Any

from tabulate import tabulate

Report = dict[str, Any]
"""A list of dictionaries is a table."""


def as_text(report: Report) -> str:
    values, tables = [], []
    for name, value in report.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            tables.append(f"\n{name}\n{tabulate(value, headers='keys', floatfmt='.6g')}")
        else:
            values.append(f"{name}: {value}")
    return "\n".join(values + tables)
