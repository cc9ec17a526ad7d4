"""Random inputs for kernels: a mixed step over pools whose free slots are NaN."""

import numpy as np
import torch

from plait.kernels.interface import DeltaGates, HeadNorms, KvPages
from plait.kernels.layout import Layout, plan_layout
from plait.runtime.transfer import upload

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Case:
    """`decodes` are context lengths; `prefills` are (start, count, snapshot positions)."""

    def __init__(self, dtype, decodes, prefills, page_size=64, splits=6, seed=0):
        self.dtype, self.page_size = dtype, page_size
        self.generator = torch.Generator(DEVICE).manual_seed(seed)
        rng = np.random.default_rng(seed)
        self.starts = np.array([*decodes, *(p[0] for p in prefills)], np.int32)
        counts = np.array([1] * len(decodes) + [p[1] for p in prefills], np.int32)
        size, self.num_tokens = len(counts), int(counts.sum())
        self.longest = int((self.starts + counts).max())
        num_pages = -(-(self.starts + counts) // page_size)
        self.num_pages = int(num_pages.sum()) + 3
        slots = np.split(rng.permutation(self.num_pages - 1) + 1, np.cumsum(num_pages))
        self.rows = rng.permutation(size).astype(np.int32)
        self.table = np.zeros((size, num_pages.max()), np.int32)
        for row, own in zip(self.rows, slots, strict=False):
            self.table[row, : len(own)] = own

        # Every other sequence resumes from a slot that it must leave alone.
        targets = np.arange(1, size + 1)
        self.sources = np.where(self.starts > 0, targets + size * (targets % 2), 0)
        wanted = [(i, at) for i, p in enumerate(prefills, len(decodes)) for at in p[2]]
        snapshots = [(*pair, slot) for slot, pair in enumerate(wanted, 2 * size + 1)]
        self.num_states = 2 * size + len(wanted) + 2
        snapshots = np.array(snapshots, np.int32).reshape(-1, 3).T
        arrays = plan_layout(self.rows, self.starts, counts, snapshots, len(decodes), splits)
        arrays |= {"sources": self.sources, "targets": targets, "page_table": self.table}
        self.layout = Layout(num_decodes=len(decodes), **upload(arrays, DEVICE))

    def random(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator, device=DEVICE).to(dtype or self.dtype)

    def small(self, *shape):
        return self.random(*shape, dtype=torch.float32)

    def fused(self, *shapes):
        """Views of one projection, as layers pass them."""
        sizes = [int(np.prod(shape)) for shape in shapes]
        parts = self.random(self.num_tokens, sum(sizes) + 16).split([*sizes, 16], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=False)]

    def states(self, *shape, dtype=None):
        pool = self.random(self.num_states, 2, *shape, dtype=dtype)[:, 1]
        pool[np.setdiff1d(np.arange(self.num_states), self.sources[self.sources > 0])] = torch.nan
        return pool

    def pages(self, kv_heads, size):
        pool = self.random(self.num_pages, 2, self.page_size, kv_heads, size)
        written = np.zeros((self.num_pages, self.page_size), bool)
        for row, start in zip(self.rows, self.starts, strict=True):
            at = np.arange(start)
            written[self.table[row, at // self.page_size], at % self.page_size] = True
        pool.masked_fill_(torch.from_numpy(~written).to(DEVICE)[:, None, :, None, None], torch.nan)
        return KvPages(*pool.unbind(1))

    def attention(self, heads, kv_heads, size, rotated, qwen):
        """Arguments of `rotate_and_store`, and the gate."""
        query, key, value = self.fused((heads, 2 * size), (kv_heads, size), (kv_heads, size))
        query, gate = query.chunk(2, dim=-1)
        angles = 3 * self.small(self.longest, rotated // 2)
        rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
        norms = HeadNorms(self.small(size) + 1, self.small(size) + 1, 1e-6) if qwen else None
        arguments = query, key, value, norms, rotations, self.pages(kv_heads, size), self.layout
        return arguments, gate if qwen else None

    def conv(self, channels, width=4):
        states = self.states(width - 1, channels)
        return *self.fused((channels,)), self.small(width, channels), states, self.layout

    def delta(self, key_heads, heads, key_size, value_size):
        qkv = self.fused((key_heads, key_size), (key_heads, key_size), (heads, value_size))
        rate = torch.logspace(-3, 1, heads, device=DEVICE)
        gates = DeltaGates(*self.fused((heads,), (heads,)), rate, self.small(heads))
        states = self.states(heads, value_size, key_size, dtype=torch.float32)
        return *qkv, gates, states, self.layout
