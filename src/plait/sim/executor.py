"""An executor that computes nothing."""

import numpy as np

from plait.engine.engine import PendingResult
from plait.scheduler.plan import Plan, StepResult


class NullExecutor:
    """Every sampled token is 0."""

    def submit(self, plan: Plan) -> PendingResult:
        result = StepResult(np.zeros(len(plan.sampled), np.int32))
        return lambda: result

    def close(self) -> None:
        """There is nothing to free."""
