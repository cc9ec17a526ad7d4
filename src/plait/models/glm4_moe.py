"""GLM-4.5 to 4.7: DeepSeek-V3's stack with grouped-query attention."""

from functools import partial

from plait.layers.norm import RmsNorm
from plait.models.decoder import Decoder, Dtypes
from plait.models.deepseek_v3 import deepseek_stack
from plait.models.family import Config, Family, attention_from, rope_from


def _build(config: Config, dtypes: Dtypes) -> Decoder:
    rope = rope_from(config, partial=True)
    norm = partial(RmsNorm, eps=config.rms_norm_eps) if config.use_qk_norm else None
    attention = partial(attention_from, config, rope, dtypes, head_norm=norm, out_bias=False)
    return deepseek_stack(config, dtypes, rope, attention)


GLM4_MOE = Family(_build)
