"""Random inputs for kernels: a mixed step over pools whose free slots are NaN."""

import math
from dataclasses import replace

import numpy as np
import torch

from plait.kernels import reference
from plait.kernels.interface import (
    DeltaGates,
    HeadNorms,
    KvPages,
    Routing,
    ScanGates,
    StateLog,
)
from plait.kernels.layout import Layout
from plait.kernels.planning import Splitting, plan_layout
from plait.runtime.staging import upload
from plait.weights.formats.base import Unpacked
from plait.weights.formats.dense import DENSE
from plait.weights.formats.fp8 import Fp8
from plait.weights.formats.int4 import Int4
from plait.weights.formats.nvfp4 import Nvfp4

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FP8 = torch.float8_e4m3fn
FORMATS = {
    "dense": DENSE,
    "fp8": Fp8("block", quantized_input=True),
    "fp8 channels": Fp8("channel", quantized_input=True),
    "fp8 tensor": Fp8("tensor", quantized_input=True),
    "fp8 weights": Fp8("block"),
    "int4": Int4(128, symmetric=True),
    "int4 zeros": Int4(32, symmetric=False),
    "int4 channels": Int4(None, symmetric=False),
    "nvfp4": Nvfp4(),
}


class Case:
    """`decodes` are context lengths; `prefills` are (start, count, snapshot positions)."""

    def __init__(
        self,
        dtype,
        decodes,
        prefills,
        page_size=64,
        splits=6,
        seed=0,
        kv_dtype=None,
        forked=None,
        widths=None,
        longest_run=1,
    ):
        """`forked` is the domains' streams and each decode's domain. `widths` count tokens."""
        domain_streams, splitting = (
            None,
            splits if isinstance(splits, Splitting) else Splitting(splits // 2),
        )
        if forked:
            domain_streams, domains = forked
            splitting = domain_streams.splitting(np.array(domains))
        splitting = splitting._replace(longest_run=longest_run)
        self.dtype, self.kv_dtype, self.page_size = dtype, kv_dtype or dtype, page_size
        self.generator = torch.Generator(DEVICE).manual_seed(seed)
        rng = np.random.default_rng(seed)
        self.starts = np.array([*decodes, *(p[0] for p in prefills)], np.int32)
        counts = np.array((widths or [1] * len(decodes)) + [p[1] for p in prefills], np.int32)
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
        arrays = plan_layout(
            self.rows, self.starts, counts, snapshots, len(decodes), splitting, bool(widths)
        )
        arrays |= {"sources": self.sources, "targets": targets, "page_table": self.table}
        self.layout = Layout(
            num_decodes=int(counts[: len(decodes)].sum()),
            width=max(widths or [1]),
            longest_run=longest_run,
            longest=self.longest,
            domain_streams=domain_streams,
            **upload(arrays, DEVICE),
        )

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

    def pages(self, kv_heads, *sizes):
        """`sizes` are those of a key and of a value."""
        written = np.zeros((self.num_pages, self.page_size), bool)
        for row, start in zip(self.rows, self.starts, strict=True):
            at = np.arange(start)
            written[self.table[row, at // self.page_size], at % self.page_size] = True
        unwritten = torch.from_numpy(~written).to(DEVICE)[..., None]
        arrays = [self.random(*written.shape, kv_heads * size) for size in sizes]
        arrays = [array.masked_fill_(unwritten, torch.nan).flatten(1) for array in arrays]
        parts = torch.cat(arrays, 1).to(self.kv_dtype).split([a.shape[1] for a in arrays], 1)
        return KvPages(*(part.unflatten(1, (self.page_size, kv_heads, -1)) for part in parts))

    def rotations(self, size):
        angles = 3 * self.small(self.longest, size // 2)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def attention(self, heads, kv_heads, size, rotated, qwen):
        """Arguments of `rotate_and_store`, and the gate."""
        query, key, value = self.fused((heads, 2 * size), (kv_heads, size), (kv_heads, size))
        query, gate = query.chunk(2, dim=-1)
        rotations, pages = self.rotations(rotated), self.pages(kv_heads, size, size)
        norms = HeadNorms(self.small(size) + 1, self.small(size) + 1, 1e-6) if qwen else None
        return (query, key, value, norms, rotations, pages, self.layout), gate if qwen else None

    def latent(self, heads, key_size, rank):
        """Arguments of `rotate_and_store`, and the latent query."""
        (query,), (key,) = self.fused((heads, 3 * key_size)), self.fused((1, key_size))
        new = query[..., -key_size:], key, self.random(self.num_tokens, 1, rank)
        pages, rotations = self.pages(1, key_size, rank), self.rotations(key_size)
        return (*new, None, rotations, pages, self.layout), self.random(len(key), heads, rank)

    def index(self, heads, size, rotated):
        """Arguments of `rotate_and_store` for an indexer, and its heads' shares."""
        query, key = (
            self.random(self.num_tokens, heads, size),
            self.random(self.num_tokens, 1, size),
        )
        keys = self.pages(1, size, size).keys
        pages, rotations = KvPages(keys, keys[..., :0]), self.rotations(rotated)
        arguments = query, key, key[..., :0], None, rotations, pages, self.layout
        return arguments, self.random(self.num_tokens, heads)

    def conv(self, channels, width=4):
        states = self.states(width - 1, channels)
        inputs = *self.fused((channels,)), self.small(width, channels), states
        if self.layout.decode_offsets is None:
            return *inputs, None, self.layout
        log = self.random(len(self.rows), width - 1 + self.layout.width, channels)
        return *inputs, log, self.log(1, 1, 1, 1)[1]

    def delta(self, key_heads, heads, key_size, value_size, decays=1):
        qkv = self.fused((key_heads, key_size), (key_heads, key_size), (heads, value_size))
        rate = torch.logspace(-3, 1, heads, device=DEVICE)
        gates = DeltaGates(*self.fused((heads,), (heads,)), rate, self.small(heads))
        states = self.states(heads, value_size, key_size, dtype=torch.float32)
        return *qkv, gates, states, *self.log(key_heads, heads, key_size, value_size, decays)

    def log(self, key_heads, heads, key_size, value_size, decays=1):
        """A log, NaN where it is unused, and a layout whose decodes have it filled unequally."""
        layout, count = self.layout, self.layout.num_stepped
        tokens, rows = StateLog.tokens_for(layout.width), torch.tensor(self.rows, device=DEVICE)
        room, bases = tokens - layout.width, rows * 5 + 3
        logged = room - torch.arange(len(rows), device=DEVICE) * 3 % room
        logged[1:2] = 0
        steps = ((torch.arange(tokens, device=DEVICE) - bases[:, None]) % tokens)[:, None, :, None]
        rates = self.small(len(rows), heads, 1, decays).abs() / 9
        weights = self.small(len(rows), heads, tokens, 1).abs() / 9
        log = StateLog(
            self.random(len(rows), key_heads, tokens, key_size),
            self.random(len(rows), heads, tokens, value_size),
            -rates * (steps + 1),
            weights,
        )
        unused = steps >= logged[:, None, None, None]
        *entries, weights = (one.masked_fill(unused, torch.nan)[rows.argsort()] for one in log)
        spans = torch.stack([rows, bases, logged, logged + layout.width > room], 1)[:count].int()
        targets = torch.cat([layout.sources[:count], layout.targets[count:]])
        layout = replace(layout, targets=targets, log_spans=spans if count else None)
        return StateLog(*entries, weights[..., 0]), layout

    def channel_delta(self, heads, key_size, value_size):
        """Some channels remember for thousands of tokens, and others for none."""
        sizes = heads, heads, key_size, value_size, key_size
        *qkv, (_, write, rate, _), states, log, layout = self.delta(*sizes)
        (decay,), bias = self.fused((heads, key_size)), 3 * self.small(heads, key_size) - 2
        return *qkv, DeltaGates(decay, write, rate, bias), states, log, layout

    def scan(self, *shape, limits=(0.0, math.inf)):
        *qkv, (time, _, rate, bias), states, log, layout = self.delta(*shape)
        return (
            *qkv,
            ScanGates(time, rate, bias, self.small(len(rate)), *limits),
            states,
            log,
            layout,
        )

    def matrix(self, kind, *shape, whole_blocks=True):
        """Of one of `FORMATS`. Scales and zeros vary, so that one in the wrong place shows."""
        format, (*experts, outputs, inputs) = FORMATS[kind], shape
        matrix = format.matrix(shape, self.dtype, whole_blocks).to_empty(device=DEVICE)
        groups = outputs, -(-inputs // matrix.group)

        def codes(*shape):
            return torch.randint(16, shape, generator=self.generator, device=DEVICE).byte()

        for expert in range(*experts) if experts else [()]:
            scales = (0.2 + self.small(*groups).abs()) * inputs**-0.5
            new = Unpacked(self.small(outputs, inputs) * inputs**-0.5)
            if matrix.encoding == "fp8":
                new = Unpacked(self.random(outputs, inputs, dtype=FP8), scales)
            elif matrix.encoding == "int4":
                zeros = None if format.symmetric else codes(*groups)
                new = Unpacked(codes(outputs, inputs), scales / 5, zeros=zeros)
            elif matrix.encoding == "nvfp4":
                # Rows range from the least of FP8's numbers to the largest, and are evened out.
                sizes = torch.logspace(-8, 7, outputs, base=2, device=DEVICE)
                narrow = (sizes[:, None] * self.small(*groups).exp2()).clamp(max=448).to(FP8)
                new = Unpacked(codes(outputs, inputs), narrow, row_scales=scales[:, 0] / sizes / 4)
            matrix.fill(expert, slice(0, outputs), new, None)
        return matrix

    def experts(self, kind, tokens, count, top_k, width, inner, parts):
        """Some experts are far more popular than others, and the second is never chosen."""
        logits = self.small(tokens, count) + self.small(count)
        logits[:, 1] = -99
        return (
            self.random(tokens, width),
            reference.route(logits, count, None, Routing(top_k)),
            self.matrix(kind, count, parts * inner, width, whole_blocks=parts * inner % 256 == 0),
            self.matrix(kind, count, width, inner),
            torch.zeros(count, dtype=torch.int32, device=DEVICE),
        )
