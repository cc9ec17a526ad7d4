"""The steps that compile a GPU's kernels before any request comes."""

from itertools import pairwise

import pytest

from plait.runtime.warmup import smaller_plans
from plait.scheduler.limits import Limits


@pytest.mark.parametrize(
    "limits", [Limits(256, 8192, 262144), Limits(32, 8192, 2048), Limits(5, 8192, 70)], ids=str
)
def test_no_size_of_step_is_a_factor_of_four_from_one_that_was_run(limits):
    plans = list(smaller_plans(limits))
    most = min(limits.max_batch_tokens, limits.num_rows * limits.max_seq_len)
    sizes = [most, *(len(plan.tokens) for plan in plans)]
    assert sizes[-1] == 1 and all(larger < 4 * smaller for larger, smaller in pairwise(sizes))
    for plan in plans:
        assert len(plan.rows) <= limits.num_rows and plan.counts.max() <= limits.max_seq_len
