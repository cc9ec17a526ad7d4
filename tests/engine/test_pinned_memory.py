"""Host memory that the GPU's driver knows of."""

import mmap

import pytest
import torch

from plait.runtime.stores import host
from support.engines import GPU
from support.pairs import DecodeWorker, PrefillWorker

pytestmark = pytest.mark.skipif(not GPU, reason="only a GPU pins memory")


def test_workers_unpin_their_buffers_when_they_close(tiny):
    before = set(host._PINNED)
    prefill = PrefillWorker(tiny("llama"))
    decode = DecodeWorker(tiny("llama"), prefill.peer)
    buffers = [slab.bytes for slab in host._PINNED - before]
    assert [buffer.is_pinned() for buffer in buffers] == [True, True]
    decode.close()
    prefill.close()
    assert [buffer.is_pinned() for buffer in buffers] == [False, False]


def test_memory_that_cannot_be_pinned_costs_only_a_warning(monkeypatch, caplog):
    memory = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", lambda *_, **__: memory)
        slabs = [host.Slab(len(memory), pinned=True) for _ in range(2)]
    assert "Cannot pin" in caplog.text
    assert torch.ones(3, device="cuda").sum() == 3
    for slab in slabs:
        slab.close()
