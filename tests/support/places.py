"""Where the fixtures are."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
POCKET = ROOT / "tests/fixtures/pocket-hybrid/model"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def outside_file(name):
    """Third-party material that is kept beside the checkout, not in it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is third-party material that this checkout does not have")
    return path
