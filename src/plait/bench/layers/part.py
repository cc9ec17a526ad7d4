"""The chosen layers, as the first rank has them. Takes no memory."""

from collections.abc import Collection
from dataclasses import dataclass

from plait.bench.layers.cases import Case, options_for
from plait.cache import CacheSpec
from plait.config.checkpoint import Checkpoint
from plait.config.options import Options
from plait.config.origins import Note
from plait.config.parallel import Place
from plait.errors import ConfigError
from plait.runtime.design import Design, design_engine, shards_at


@dataclass(frozen=True)
class Part:
    options: Options
    design: Design
    """Its decoder has only these layers."""
    spec: CacheSpec

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        options: Options,
        layers: Collection[int],
        largest: Case,
        *,
        sizing_only: bool = False,
    ) -> "Part":
        options = options_for(options, largest)
        design = design_engine(checkpoint, options, sizing_only=sizing_only)
        decoder, settings = design.decoder, design.settings
        if max(layers) >= decoder.num_layers:
            raise ConfigError(
                f"--layer-indices has {max(layers)}, but this model's layers are 0 to "
                f"{decoder.num_layers - 1}."
            )
        if largest.length > settings.limits.max_seq_len:
            limit = "--max-seq-len" if options.max_seq_len else "the model's limit"
            raise ConfigError(
                f"--seq-len-kv-cache plus --seq-len-q is {largest.length}, but {limit} is "
                f"{settings.limits.max_seq_len}."
            )
        decoder.keep(layers, shards_at(settings.parallel, Place()), first=False, last=False)
        design.reasons.notes.extend(_idle_options(options, settings.parallel.pp))
        return cls(options, design, CacheSpec(decoder.cache_arrays(), settings.page_size))


def _idle_options(options: Options, stages: int) -> list[Note]:
    idle = {
        "pp": (stages > 1, "the chosen layers run as one stage"),
        "host_cache": (options.host_cache, "dummy requests stay on the device"),
        "disk_cache": (options.disk_cache, "dummy requests stay on the device"),
        "speculate": (options.speculate, "--seq-len-q sets the number of drafts"),
    }
    return [Note(key, why) for key, (given, why) in idle.items() if given]
