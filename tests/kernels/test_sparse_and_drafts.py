"""The kernels of sparse attention, and recurrent kernels in a step with drafts."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from plait.kernels import gpu, reference
from plait.kernels.interface import Selection, Skipping
from support.kernel_cases import DEVICE, Case
from support.kernel_checks import DTYPES, ON_GPU, assert_close, compare, quiet, widened

pytestmark = quiet
widest_and_narrowest = pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)


def real_unless_slow(dtype, real, small):
    return real if ON_GPU and dtype != torch.float32 else small


@widest_and_narrowest
@pytest.mark.parametrize("longest_run", [3, 4])
def test_a_row_s_drafts_attend_together_also_when_it_lags(dtype, longest_run):
    # Runs cross the edges of pages and of splits, and one has fewer units than it planned for.
    starts, widths = [0, 62, 127, 700, 30], [4, 4, 2, 4, 1]
    case = Case(dtype, starts, [(5, 3, [])], splits=40, widths=widths, longest_run=longest_run)
    planned = Case(
        dtype, [3, 65, 130, 704, 30], [], splits=40, widths=widths, longest_run=longest_run
    )
    shape = real_unless_slow(dtype, (24, 4, 256, 64, True), (6, 2, 16, 8, True))
    arguments, gate = case.attention(*shape)
    query = gpu.rotate_and_store(*arguments)
    layout = replace(case.layout, splits=planned.layout.splits, merges=planned.layout.merges)
    owners = set(layout.splits[0, :, 0].tolist())
    assert (
        len(owners - {-1}) == (5 if longest_run == 4 else 8) and (layout.merges[0, :, 1] > 1).any()
    )
    compare("paged_attention", (query, arguments[5], 0.2, gate, layout), dtype)


def peaked_attention(case, shape):
    """Every query likes one direction, and only some pages have it."""
    arguments, gate = case.attention(*shape)
    query, pages = gpu.rotate_and_store(*arguments), arguments[5]
    query[..., 0] = 30 * shape[2] ** 0.5 / 8
    pages.keys[..., 0] = 0
    pages.keys[case.layout.page_table[:, ::3], :, :, 0] = 8
    return query, pages, shape[2] ** -0.5, gate, case.layout


@widest_and_narrowest
def test_skip_softmax(dtype, monkeypatch):
    # Hopper's screening takes pages in pairs, so these follow an even and an odd number.
    late = [(2200, 140, []), (2270, 5, [])] if ON_GPU else [(1100, 5, [])]
    case = Case(dtype, [1, 64, 700], [(0, 3, []), *late], splits=3)
    shape = real_unless_slow(dtype, (16, 4, 256, 64, True), (2, 1, 16, 8, True))
    arguments, counts = peaked_attention(case, shape), []
    # What is skipped depends on the tiles, which are smaller on a small GPU.
    tiles = gpu.screening.prefill_tiles(arguments[0], arguments[1].keys)
    monkeypatch.setattr(reference.attention, "attention_tiles", lambda *_: tiles)
    for factor in (0.0, 100.0):
        got, want = (torch.zeros(2, dtype=torch.int64, device=DEVICE) for _ in range(2))
        out = gpu.paged_attention(*arguments, Skipping(factor, factor, got))
        expected = reference.paged_attention(*arguments, Skipping(factor, factor, want))
        dense = reference.paged_attention(*map(widened, arguments))
        assert got.tolist() == want.tolist()
        counts.append(got.tolist())
        # The reference's tiles follow the dtype, so it cannot be given wider inputs here.
        assert_close(out, expected if factor else dense, dtype, 2)
    assert counts[0][1] == 0 and counts[1][1] > 0.3 * counts[1][0]


@widest_and_narrowest
def test_selected_decode(dtype):
    case = Case(dtype, [0, 30, 99, 100, 101, 103, 640], [(0, 3, [])], page_size=16)
    shape = real_unless_slow(dtype, (16, 4, 256, 64, True), (4, 2, 24, 8, True))
    arguments, gate = case.attention(*shape)
    arguments = gpu.rotate_and_store(*arguments), arguments[5], 0.2, gate, case.layout
    dense = reference.paged_attention(*map(widened, arguments))
    for num_groups in (9, 64) if ON_GPU or dtype == torch.float32 else (9,):
        selection = Selection(case.small(7, shape[1], shape[2]), 100, 4, num_groups)
        out, _ = compare("paged_attention", (*arguments, selection), dtype)
        differs = (out - dense).flatten(1).norm(dim=1) > 0.05 * dense.flatten(1).norm(dim=1)
        assert differs.tolist() == [False] * 3 + [num_groups == 9] * 3 + [True] + [False] * 3


@widest_and_narrowest
def test_indexed_latent_attention(dtype):
    case = Case(dtype, [1, 39, 1100], [(0, 3, []), (37, 7, [])])
    arguments, shares = case.index(*real_unless_slow(dtype, (64, 128, 64), (20, 32, 16)))
    query, wide = compare("rotate_and_store", arguments, dtype)
    assert_close(arguments[5].keys, wide[5].keys, dtype)
    arguments = query, shares, arguments[5].keys, 40, case.layout
    chosen, wanted = gpu.choose_tokens(*arguments), reference.choose_tokens(*arguments)
    for got, want, position in zip(chosen, wanted, case.layout.positions.tolist(), strict=True):
        assert set(got[: position + 1].tolist()) == set(want[: position + 1].tolist())
    arguments, latent_query = case.latent(*real_unless_slow(dtype, (128, 64, 512), (3, 16, 48)))
    query = gpu.rotate_and_store(*arguments)
    compare(
        "latent_attention", (query, latent_query, arguments[5], 0.1, case.layout, chosen), dtype
    )
