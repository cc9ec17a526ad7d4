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


@pytest.mark.parametrize("arrange", [torch.clone, laid_out], ids=["by row", "laid out"])
@pytest.mark.parametrize("num_tokens", [0, 1, 2, 64, 65])
def test_linear_equals_the_exact_product(threads, arrange, num_tokens):
    generator = torch.Generator().manual_seed(0)
    weight = arrange(torch.empty(531, 515)).normal_(std=0.05, generator=generator)
    x = torch.randn(num_tokens, 600, generator=generator)[:, 7:522]
    bias, out = torch.randn(531, generator=generator), torch.full((num_tokens, 531), torch.nan)
    want = (x.double() @ weight.double().T).float()

    assert reference.linear(x, weight, out=out) is out
    plain, biased = reference.linear(x, weight), reference.linear(x, weight, bias)
    for got in (out, plain, biased - bias):
        assert got.is_contiguous()
        torch.testing.assert_close(got, want, rtol=0, atol=2e-5)
