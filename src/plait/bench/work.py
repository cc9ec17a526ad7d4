"""What a model reads and computes in a step, for the clock of a replay."""

import math

from plait.layers.attention import Attention
from plait.layers.linear import Linear
from plait.layers.mla import LatentAttention
from plait.layers.moe import Moe
from plait.runtime.design import Design
from plait.runtime.state_logs import state_passes
from plait.sim.rates import Work


def work_of(design: Design) -> Work:
    """With `--tp`, a rank does an even share. Collectives and a pipeline's overlap are left out."""
    decoder, ranks = design.decoder, design.settings.parallel.tp
    flops = expert_flops = attention_flops = expert_bytes = expert_share = 0.0
    in_fp8 = False
    for module in decoder.stack.modules():
        if isinstance(module, Linear):
            flops += sum(2 * math.prod(matrix.shape) for matrix in module.matrices)
            in_fp8 |= any(matrix.quantized_input for matrix in module.matrices)
        elif isinstance(module, Moe):
            taken = module.routing.top_k + bool(module.routing.shared)
            each = sum(math.prod(one.matrix.shape[1:]) for one in (module.up, module.down))
            expert_flops += 2 * each * taken
            expert_bytes += module.expert_bytes * len(module.hits)
            expert_share = taken / len(module.hits)
        elif isinstance(module, Attention):
            attention_flops += 4 * module.heads * module.head_size
        elif isinstance(module, LatentAttention):
            shape = module.shape
            attention_flops += 2 * shape.heads * (2 * shape.rank + shape.rotated_size)
    # Only a few rows of the embedding are read, unless it is also the output head.
    unread_bytes = 0 if decoder.own_head is None else decoder.embedding.nbytes
    dense_bytes = decoder.weight_bytes - decoder.vision_bytes - unread_bytes - expert_bytes
    return Work(
        design.widest,
        decoder.num_layers,
        dense_bytes / ranks,
        expert_bytes / ranks,
        expert_share,
        flops / ranks,
        expert_flops / ranks,
        attention_flops / ranks,
        in_fp8,
        state_passes(decoder),
    )
