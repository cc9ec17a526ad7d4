"""Which rank has which layers, which part of them, and whose requests."""

from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

from plait.config.options import Options
from plait.errors import ConfigError


class Place(NamedTuple):
    group: int = 0
    """Ranks of a group serve the same requests."""
    stage: int = 0
    part: int = 0


@dataclass(frozen=True)
class Parallel:
    dp: int
    partition: tuple[int, ...]
    """Layers in each stage."""
    tp: int

    @property
    def pp(self) -> int:
        return len(self.partition)

    @property
    def places(self) -> list[Place]:
        """By rank. Those that talk most are neighbours, and so likeliest to share a machine."""
        every = product(range(self.pp), range(self.dp), range(self.tp))
        return [Place(group, stage, part) for stage, group, part in every]

    def layers(self, stage: int) -> range:
        edges = [0, *accumulate(self.partition)]
        return range(edges[stage], edges[stage + 1])


def count_ranks(options: Options) -> int:
    return options.tp * options.dp * (options.pp or len(options.pp_partition) or 1)


def resolve_parallel(options: Options, num_layers: int) -> Parallel:
    partition, stages = options.pp_partition, options.pp or 1
    if not partition:
        if stages > num_layers:
            raise ConfigError(f"--pp is {stages}, but this model has only {num_layers} layers.")
        # The last stage also has the output head, so earlier ones take the odd layers.
        partition = tuple((num_layers + stages - 1 - at) // stages for at in range(stages))
    elif options.pp not in (None, len(partition)):
        raise ConfigError(f"--pp is {stages}, but --pp-partition has {len(partition)} stages.")
    elif sum(partition) != num_layers:
        raise ConfigError(
            f"--pp-partition adds up to {sum(partition)} layers, but this model has {num_layers}."
        )
    return Parallel(options.dp, partition, options.tp)
