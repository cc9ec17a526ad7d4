"""What `plait bench engine` counts for a mixture of experts."""

from plait.bench.engine import measure
from plait.config.options import Options


def test_dummy_weights_spread_tokens_and_only_hit_experts_count(tiny):
    # In a small vocabulary, greedy replies soon run into each other and share their experts.
    model = tiny("qwen3_next", num_experts=64, vocab_size=4096, moe_intermediate_size=192)
    options = Options(
        load_format="dummy", dtype="float32", cache_memory=64 << 20, max_batch_size=16
    )
    one, many = measure(str(model), options, [1, 16], context=8, steps=6, prefills=[8])["decode"]
    assert one["experts_hit"] == 2
    # Sixteen even draws of two would hit 25.5.
    assert 20 < many["experts_hit"] <= 32
    assert many["floor_ms"] > 4 * one["floor_ms"]
