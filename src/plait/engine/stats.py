"""Adds up the cache reports of several engines."""

from collections.abc import Sequence
from typing import Any


def summed(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Only numbers are kept."""
    total: dict[str, Any] = {}
    for key in dict.fromkeys(key for report in reports for key in report):
        values = [report[key] for report in reports if key in report]
        if all(isinstance(value, dict) for value in values):
            total[key] = summed(values)
        elif all(type(value) in (int, float) for value in values):
            # A request has to fit whichever engine gets it.
            total[key] = min(values) if key == "max_request_tokens" else sum(values)
    return total
