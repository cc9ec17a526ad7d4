"""Fills a decoder from safetensors files, or with random numbers."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from plait.errors import CheckpointError
from plait.layers.base import Weight
from plait.models.decoder import Decoder
from plait.models.family import Family

_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def find_weights(decoder: Decoder, family: Family, files: list[Path]) -> dict[str, Stored]:
    """Pair every weight of `decoder` with a stored tensor, reading only the files' headers."""
    wanted, found = decoder.weights(), {}
    for stored in _list_tensors(files):
        name = stored.name
        for published, own in family.renamed.items():
            if name.startswith(published):
                name = own + name.removeprefix(published)
        # Some exports keep a copy of a tied head, or the RoPE rates that follow from the config.
        derived = name == "lm_head.weight" or name.endswith(".rotary_emb.inv_freq")
        if name in found:
            raise CheckpointError(f"The checkpoint has the weight {name} twice.")
        if name in wanted or not (derived or name.startswith(family.unused)):
            found[name] = stored
    problems = [
        _listed("lacks", [name for name in wanted if name not in found]),
        _listed("has unexpected", [found[name].name for name in found if name not in wanted]),
    ]
    if any(problems):
        raise CheckpointError(f"The checkpoint {' and '.join(filter(None, problems))}.")
    for name, stored in found.items():
        if stored.dtype not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{stored.name} is stored as {stored.dtype}; quantized weights are not supported."
            )
        if stored.shape != wanted[name].target.shape:
            raise CheckpointError(
                f"{stored.name} has shape {list(stored.shape)}, but config.json implies "
                f"{list(wanted[name].target.shape)}."
            )
    return found


def load_weights(decoder: Decoder, found: dict[str, Stored]) -> None:
    weights = decoder.weights()
    total = decoder.weight_bytes
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, delay=1) as progress:
        for file in sorted({stored.file for stored in found.values()}):
            with safe_open(file, "pt") as tensors:
                for name, stored in found.items():
                    if stored.file == file:
                        _fill(weights[name], tensors.get_tensor(stored.name))
                        progress.update(weights[name].target.nbytes)


def load_dummy_weights(decoder: Decoder) -> None:
    device = decoder.embedding.device
    generator = torch.Generator(device).manual_seed(0)
    for weight in decoder.weights().values():
        values = torch.empty_like(weight.target)
        _fill(weight, values.normal_(weight.dummy_mean, 0.02, generator=generator))


def _fill(weight: Weight, stored: torch.Tensor) -> None:
    weight.target.copy_(weight.convert(stored.float()) if weight.convert else stored)


def _list_tensors(files: list[Path]) -> list[Stored]:
    listed = []
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dictionary)
                    header = tensors.get_slice(name)
                    listed.append(Stored(file, name, tuple(header.get_shape()), header.get_dtype()))
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {file}: {error}") from error
    return listed


def _listed(verb: str, names: Collection[str]) -> str:
    if not names:
        return ""
    shown = sorted(names)[:5]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"{verb} weights: {', '.join(shown)}{more}"
