"""The CPU's routines for large float32 weights, which no tiny model reaches."""

import pytest
import torch

from plait.kernels import reference
from plait.kernels.reference.projection import laid_out


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("by_column", [False, True], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("arrange", [torch.clone, laid_out], ids=["by row", "laid out"])
@pytest.mark.parametrize("num_tokens", [0, 1, 2, 9, 64, 65])
def test_linear_equals_the_exact_product(threads, by_column, arrange, num_tokens, monkeypatch):
    monkeypatch.setattr(reference.projection, "_BY_COLUMN", by_column)
    generator = torch.Generator().manual_seed(0)
    weight = arrange(torch.empty(534, 515)).normal_(std=0.05, generator=generator)
    x = torch.randn(num_tokens, 600, generator=generator)[:, 7:522]
    bias, out = torch.randn(534, generator=generator), torch.full((num_tokens, 534), torch.nan)
    want = (x.double() @ weight.double().T).float()

    assert reference.linear(x, weight, out=out) is out
    plain, biased = reference.linear(x, weight), reference.linear(x, weight, bias)
    for got in (out, plain, biased - bias):
        assert got.is_contiguous()
        torch.testing.assert_close(got, want, rtol=0, atol=2e-5)
    gate, value = want.chunk(2, dim=1)
    gated = reference.gated_linear(x, weight)
    torch.testing.assert_close(gated, gate * gate.sigmoid() * value, rtol=0, atol=1e-4)
