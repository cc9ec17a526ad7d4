"""Fills a decoder from safetensors files, or with random numbers."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from plait.errors import CheckpointError
from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.kernels.reference.projection import dequantized
from plait.layers.base import Weight
from plait.models.decoder import Decoder
from plait.models.family import Family

_FLOAT_TYPES = ("F32", "BF16", "F16", "F64")
_FP8_TYPE = "F8_E4M3"
_SCALES = "_scale_inv"
_STACKED = re.compile(rf"(.*\.experts)\.(\w+_proj)({_SCALES})?")


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    part: tuple[int | slice, ...] = ()
    """Which part of the tensor called `name` is meant. `shape` is that part's."""
    scales: "Stored | None" = None
    """For 8-bit values that the decoder keeps in its own dtype."""


def find_weights(decoder: Decoder, family: Family, files: list[Path]) -> dict[str, Stored]:
    """Pair every weight of `decoder` with a stored tensor.

    Only the files' headers are read, unless they also hold a head that should be tied.
    """
    wanted, found, unused = decoder.weights(), {}, family.unused + decoder.unused
    for whole in _list_tensors(files):
        for name, stored in _separated(family.own_name(whole.name), whole):
            # Some exports keep the RoPE rates, which follow from the config.
            derived = name.endswith(".rotary_emb.inv_freq")
            if name in found:
                raise CheckpointError(f"The checkpoint has the weight {name} twice.")
            if name.removesuffix(_SCALES) in wanted or not (derived or name.startswith(unused)):
                found[name] = stored
    for name in wanted.keys() & found.keys():
        scales = name + _SCALES
        if found[name].dtype == _FP8_TYPE and scales in found and scales not in wanted:
            found[name] = found[name]._replace(scales=found.pop(scales))
    if decoder.mtp and not decoder.mtp.weights().keys() & found.keys():
        raise CheckpointError(
            f"--speculate mtp needs an MTP head, and this checkpoint has none: it lacks "
            f"{decoder.mtp.names.projection}.weight. ngram needs no head."
        )
    tied_head = found.pop("lm_head.weight", None) if decoder.own_head is None else None
    problems = [
        _listed("lacks", [name for name in wanted if name not in found]),
        _listed("has unexpected", {found[name].name for name in found if name not in wanted}),
    ]
    if any(problems):
        raise CheckpointError(f"The checkpoint {' and '.join(filter(None, problems))}.")
    for name, stored in found.items():
        narrow = stored.scales or wanted[name].target.dtype == torch.float8_e4m3fn
        _check(stored, wanted[name].shape, (_FP8_TYPE,) if narrow else _FLOAT_TYPES)
        if stored.scales:
            blocks = tuple(-(-size // FP8_BLOCK) for size in stored.shape)
            _check(stored.scales, blocks, _FLOAT_TYPES)
    if tied_head:
        _check_copy(tied_head, found["model.embed_tokens.weight"])
    return found


def load_weights(decoder: Decoder, found: dict[str, Stored]) -> None:
    """`decoder` may be one rank's part of the one that `found` is for."""
    weights = decoder.weights()
    found = {name: found[name] for name in weights}
    total = decoder.weight_bytes
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, delay=1) as progress:
        for file in sorted({stored.file for stored in found.values()}):
            with safe_open(file, "pt") as tensors:
                for name, stored in found.items():
                    if stored.file == file:
                        _fill(weights[name], _kept(weights[name], _read(tensors, stored)))
                        progress.update(weights[name].target.nbytes)


def load_dummy_weights(decoder: Decoder) -> None:
    device = decoder.embedding.device
    generator = torch.Generator(device).manual_seed(0)
    for weight in decoder.weights().values():
        dtype = weight.target.dtype if weight.target.itemsize > 1 else torch.bfloat16
        values = torch.empty(weight.shape, dtype=dtype, device=device)
        _fill(weight, values.normal_(weight.dummy_mean, weight.dummy_std, generator=generator))


def _separated(name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
    """Experts that are stacked, and gates that are joined to their `up_proj`, one by one."""
    stacked = _STACKED.fullmatch(name)
    if stacked and len(stored.shape) == 3:
        experts, projection, suffix = stacked.groups("")
        for index in range(stored.shape[0]):
            one = stored._replace(shape=stored.shape[1:], part=(index,))
            yield from _separated(f"{experts}.{index}.{projection}.weight{suffix}", one)
    elif ".gate_up_proj." in name and stored.shape and stored.shape[0] % 2 == 0:
        rows = stored.shape[0] // 2
        if stored.dtype == _FP8_TYPE and rows % FP8_BLOCK:
            raise CheckpointError(
                f"{stored.name} joins two 8-bit matrices of {rows} rows, so that they share a "
                f"block. Supported: multiples of {FP8_BLOCK}."
            )
        for half, first in ((".gate_proj.", 0), (".up_proj.", rows)):
            part = *stored.part, slice(first, first + rows)
            one = stored._replace(shape=(rows, *stored.shape[1:]), part=part)
            yield name.replace(".gate_up_proj.", half), one
    else:
        yield name, stored


def _check(stored: Stored, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
    if stored.dtype not in dtypes:
        raise CheckpointError(
            f"{stored.name} is stored as {stored.dtype}, but config.json implies "
            f"{' or '.join(dtypes)}."
        )
    if stored.shape != shape:
        raise CheckpointError(
            f"{stored.name} has {'parts of ' if stored.part else ''}shape {list(stored.shape)}, "
            f"but config.json implies {list(shape)}."
        )


def _check_copy(head: Stored, embedding: Stored) -> None:
    with safe_open(head.file, "pt") as heads, safe_open(embedding.file, "pt") as embeddings:
        if not torch.equal(_read(heads, head), _read(embeddings, embedding)):
            raise CheckpointError(
                f"config.json sets tie_word_embeddings, but {head.name} differs from "
                f"{embedding.name}. Set it to false to use both."
            )


def _read(tensors: safe_open, stored: Stored) -> torch.Tensor:
    name, part = stored.name, stored.part
    values = tensors.get_slice(name)[part] if part else tensors.get_tensor(name)
    if stored.scales is None:
        return values
    with safe_open(stored.scales.file, "pt") as others:
        return dequantized(Matrices(values, _read(others, stored.scales).float()), torch.float32)


def _kept(weight: Weight, stored: torch.Tensor) -> torch.Tensor:
    """The file is mapped, so what is not selected is not read."""
    for axis, own in weight.kept.items():
        stored = stored[(slice(None),) * axis + (own,)]
    return stored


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
