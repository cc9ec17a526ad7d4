"""vLLM's real scheduler and cache manager with no model, at Qwen3-Next-80B's shape.

Written for vLLM 0.35.0, whose internals it uses; no vLLM code is changed. Only the layers (which
declare cache shapes) and the sampler are stand-ins, so vLLM picks the block size, page padding,
cache groups and chunk ends itself.
"""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.envs import enable_envs_cache
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.platforms.interface import Platform
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

VOCAB = 151_936
# vLLM refuses a budget that cannot hold one request this long. The model's own limit takes 6.2 GiB.
MAX_LEN = 32_768
BATCH = 256
MODEL = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "dtype": "bfloat16",
    "vocab_size": VOCAB,
    "max_position_embeddings": MAX_LEN,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


class AttentionLayer(AttentionLayerBase):
    """Declares what vLLM's Attention layer does with FlashAttention."""

    def get_attn_backend(self) -> Any:
        return FlashAttentionBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=2,
            head_size=256,
            head_size_v=256,
            dtype=torch.bfloat16,
        )
        return FullAttentionManager.layer_config(spec)


class DeltaNetLayer(MambaBase):
    """Declares what vLLM's Qwen GDN layer does on Hopper (FlashInfer prefill)."""

    requires_grid_checkpoint_alignment = True

    def __init__(self, config: VllmConfig) -> None:
        self.config = config

    @property
    def mamba_type(self) -> Any:
        return MambaAttentionBackendEnum.GDN_ATTN

    def get_state_shape(self) -> Any:
        return Qwen3NextForCausalLM.get_mamba_state_shape_from_config(self.config)

    def get_state_dtype(self) -> Any:
        return Qwen3NextForCausalLM.get_mamba_state_dtype_from_config(self.config)

    def get_cache_checkpoint_alignment(self) -> int:
        return 64  # FLASHINFER_GDN_CHECKPOINT_ALIGNMENT


def make_config(cache_options: dict[str, Any], chunk: int) -> VllmConfig:
    """Build a VllmConfig from a local config.json and let vLLM size its blocks."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        config = VllmConfig(
            model_config=ModelConfig(model=folder, skip_tokenizer_init=True),
            cache_config=CacheConfig(mamba_ssm_cache_dtype="float32", **cache_options),
            device_config=DeviceConfig(device="cpu"),
            scheduler_config=SchedulerConfig(
                max_model_len=MAX_LEN,
                is_encoder_decoder=False,
                max_num_batched_tokens=chunk,
                max_num_seqs=BATCH,
                enable_chunked_prefill=True,
                async_scheduling=False,
            ),
        )
    # With no device found, vLLM turns its hybrid manager off; on CUDA it is on.
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    for i in range(48):
        config.compilation_config.static_forward_context[f"model.layers.{i}.mixer"] = (
            AttentionLayer() if i % 4 == 3 else DeltaNetLayer(config)
        )
    Platform.update_block_size_for_backend(config)
    return config


class Engine:
    """vLLM's scheduler, set up as EngineCore does it, with a scripted sampler."""

    def __init__(self, config: VllmConfig, budget_bytes: int) -> None:
        cache = config.cache_config
        layers = {
            name: layer.get_kv_cache_config(config)
            for name, layer in config.compilation_config.static_forward_context.items()
        }
        layout = resolve_kv_cache_layout(config, [["LBNHC"]], layers.values())
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        plans = kv_cache_planning.get_kv_cache_configs(config, [layers], [budget_bytes], groups)
        plans[0].kv_cache_layout = layout.name
        plan = kv_cache_utils.generate_scheduler_kv_cache_config(plans)
        cache.num_gpu_blocks = plan.num_blocks
        config.validate_block_size()
        block, unit = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        plan.hash_block_size = unit
        plan.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            plan, config, block, unit
        )
        self.scheduler = Scheduler(config, plan, StructuredOutputManager(config), block, unit)
        hash_fn = get_hash_fn_by_name(cache.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_fn)
        self.hasher = kv_cache_utils.get_request_block_hasher(
            unit, hash_fn, config.num_hash_lookahead_tokens
        )
        self.block: int = block
        self.replies: dict[str, list[int]] = {}
        self.hits: dict[str, int] = {}
        self.ids = itertools.count()
        enable_envs_cache()  # As EngineCore does once started.

    def add(self, prompt: list[int], reply: list[int]) -> Request:
        """Queue a request that will generate exactly `reply`."""
        name = str(next(self.ids))
        params = SamplingParams(max_tokens=len(reply), ignore_eos=True)
        request = Request(name, prompt, params, None, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        self.replies[name] = reply
        return request

    def step(self) -> None:
        batch = self.scheduler.schedule()
        names = list(batch.num_scheduled_tokens)
        if not names:
            raise RuntimeError("nothing was scheduled: the budget is too small")
        for new in batch.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
        sampled = []
        for name in names:
            request = self.scheduler.requests[name]
            done = request.num_output_tokens
            prefilling = request.num_computed_tokens < request.num_tokens
            sampled.append([] if prefilling else self.replies[name][done : done + 1])
        output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        self.scheduler.update_from_output(batch, output)

    def serve(self, prompt: list[int], reply: list[int]) -> int:
        """Run one request to its end and return its cached prompt tokens."""
        request = self.add(prompt, reply)
        name = request.request_id
        while not request.is_finished():
            self.step()
            done, offset = request.num_output_tokens, request.num_tokens % self.block
            if done > 2 and offset > 3:
                # Decode steps inside a block allocate and free nothing: jump them.
                jump = min(self.block - offset, len(reply) - done) - 2
                if jump > 0:
                    request.append_output_token_ids(reply[done : done + jump])
                    request.num_computed_tokens += jump
        del self.replies[name]
        return self.hits.pop(name)
