"""The kernels of residual streams, n-gram embeddings and indexed attention."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from plait.kernels import gpu, reference
from plait.kernels.gpu import group_index
from support import qwen4_cases as cases
from support.kernel_cases import FP8, Case
from support.kernel_checks import DTYPES, ON_GPU, assert_close, compare, quiet, real_size, widened

pytestmark = quiet
widest_and_narrowest = pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)


def step(dtype, **how):
    """Drafts beside prompts, which begin and end at each place in a group."""
    prefills = [(0, 5, []), (61, 9, []), (130, 3, [])]
    return Case(dtype, [2, 150, 63], prefills, widths=[1, 4, 2], **dict(page_size=16) | how)


def check_streams(case, count, width, rank):
    norming, mixing = cases.streams(case, count, width, rank)
    x, gain, eps, update = norming
    for arguments in (norming, (x, None, eps, update), (x, gain, eps, None)):
        _, (added, *_) = compare("norm_streams", arguments, case.dtype)
        assert_close(x, added, case.dtype)
    compare("mix_streams", mixing, case.dtype)
    gates = cases.ngram_gates(case, count, width)
    wanted = reference.gate_ngrams(*map(widened, gates))
    for got, want in zip(gpu.gate_ngrams(*gates), wanted, strict=True):
        assert_close(got, want, case.dtype)


def check_indexed_attention(case, index_shape, count, attention_shape):
    arguments = cases.index(case, *index_shape)
    query, (*_, wanted, _) = compare("index_groups", arguments, case.dtype)
    pages, layout = arguments[-2:]
    for got, want in zip(pages, wanted, strict=True):
        assert_close(got, want, case.dtype)
    # Scores are then small whole numbers: exact in any order of summing, and often tied.
    pages.keys.copy_(pages.keys.round())
    choosing = query.round(), pages, count, layout
    chosen = gpu.choose_groups(*choosing)
    assert torch.equal(chosen, reference.choose_groups(*choosing))
    assert (chosen[:, -1] >= count).any()
    storing, gate = case.attention(*attention_shape)
    query = reference.rotate_and_store(*storing).contiguous()
    attending = query, storing[5], 0.1, gate, layout, chosen, pages.group_tokens
    compare("attend_to_groups", attending, case.dtype)


@widest_and_narrowest
def test_streams(dtype):
    check_streams(Case(dtype, [1] * 3, []), 3, 40, 72)


def test_mixing_the_streams_of_a_prompt():
    case = Case(DTYPES[-1], [], [(0, 70, [])])
    compare("mix_streams", cases.streams(case, 4, 48, 24)[1], case.dtype)


@pytest.mark.parametrize(
    "shape", [(3, 3, 10), (4, 2, 160, True), (3, 2, 8, False, range(1, 3))], ids=str
)
def test_ngram_rows(shape):
    arguments = cases.ngrams(step(DTYPES[-1]), *shape)
    assert torch.equal(gpu.embed_ngrams(*arguments), reference.embed_ngrams(*arguments))


@widest_and_narrowest
def test_a_convolution_longer_than_a_block_of_tokens(dtype):
    arguments = Case(dtype, [3, 30], [(0, 4, [2]), (5, 21, [7, 20])]).conv(3, width=10)
    _, (_, _, states, *_) = compare("causal_conv", arguments, dtype)
    assert_close(arguments[2][1:], states[1:], dtype)


@pytest.mark.parametrize(("dtype", "group"), [(DTYPES[0], 4), (DTYPES[-1], 2)], ids=str)
def test_indexed_attention(dtype, group, monkeypatch):
    """Scores are made in several lots, and a row of them is picked from in several blocks."""
    monkeypatch.setattr(group_index, "MAX_INDEX_SCORES", 12 * (154 // group + 1))
    if not ON_GPU:
        monkeypatch.setattr(group_index, "_PICK_BLOCK", 32)
    check_indexed_attention(step(dtype), (3, 24, 8, group), 5, (4, 2, 24, 8, True))


@pytest.mark.parametrize("kv_dtype", [None, pytest.param(FP8, marks=pytest.mark.needs_fp8)])
def test_few_tokens_split_their_lists_as_in_a_graph(kv_dtype):
    """One split is empty, and the longest context is far beyond any that there is."""
    case = Case(DTYPES[-1], [6, 701], [], kv_dtype=kv_dtype)
    case.layout = replace(case.layout, longest=1 << 18)
    check_indexed_attention(case, (4, 16, 8, 4), 50, (3, 1, 16, 8, True))


def test_the_best_groups_differ_in_the_last_bit_or_are_not_numbers():
    case = Case(torch.float32, [255, 255], [])
    *_, pages, layout = cases.index(case, 1, 16, 8, 4)
    steps = torch.arange(64, device=pages.keys.device) * 13 % 64
    pages.keys.zero_()[layout.page_table[layout.rows[0]], :, 0] = 1 + steps.view(4, 16) * 2.0**-23
    query = torch.ones_like(pages.keys[:2, :1])
    query[1] = torch.nan
    best, spoiled = gpu.choose_groups(query, pages, 9, layout)
    assert best.tolist() == (steps >= 55).nonzero().flatten().tolist()
    assert len(set(spoiled.tolist()) & set(range(64))) == 9


@real_size
@pytest.mark.parametrize(
    ("decodes", "prefills"),
    [
        ([70_000], []),
        ([2050, 2051, 9000, 40] * 16, []),
        ([5000], [(1900, 300, []), (8001, 77, [])]),
    ],
    ids=["one", "many", "prompts"],
)
def test_at_the_sizes_of_flash_next(decodes, prefills):
    case = Case(torch.bfloat16, decodes, prefills)
    check_streams(case, 4, 2560, 320)
    check_indexed_attention(case, (4, 128, 64, 4), 512, (24, 2, 256, 64, True))
