"""Which weights a checkpoint stores in fewer bits, read from its config."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from plait.config.checkpoint import Checkpoint
from plait.errors import CheckpointError
from plait.kernels.interface import FP8_BLOCK
from plait.layers.base import Projection, Quantization
from plait.models.decoder import Decoder
from plait.models.family import Family

_MODELOPT_FILE = "hf_quant_config.json"
_EXEMPTING_KEYS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_FP8_SETTINGS = {
    "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
}
_SUPPORTED = "Supported: float32, bfloat16, float16 and block-scaled 'fp8' checkpoints."


class Scheme(NamedTuple):
    kind: Quantization
    exempt: list[str]
    """Modules that keep the model's dtype: names, globs, or regular expressions after "re:"."""


def scheme_of(checkpoint: Checkpoint, sizing_only: bool) -> Scheme | None:
    key, settings = "quantization_config", checkpoint.setting("quantization_config")
    if not settings:
        key, settings = _MODELOPT_FILE, _modelopt_settings(checkpoint)
    if not settings:
        return None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{key} is {settings!r}, which is not supported. {_SUPPORTED}")
    exempt = [str(name) for listing in _EXEMPTING_KEYS for name in settings.get(listing) or ()]
    kind = _kind_of(key, settings)
    if kind != "block-scaled FP8" and not sizing_only:
        raise CheckpointError(
            f"{key} asks for {kind} weights, which `plait plan` can size but plait cannot run. "
            + _SUPPORTED
        )
    return Scheme(kind, exempt)


def _kind_of(key: str, settings: dict[str, Any]) -> Quantization:
    method, algorithm = settings.get("quant_method"), settings.get("quant_algo")
    if algorithm == "NVFP4" or settings.get("format") == "nvfp4-pack-quantized":
        return "NVFP4"
    if algorithm == "FP8" or (method == "fp8" and not settings.get("weight_block_size")):
        return "per-tensor FP8"
    if method != "fp8":
        asked = " ".join(repr(word) for word in (method, algorithm) if word) or repr(settings)
        raise CheckpointError(
            f"{key} asks for {asked} weights, which are not supported. {_SUPPORTED}"
        )
    for name, supported in _FP8_SETTINGS.items():
        if settings.get(name, supported) != supported:
            raise CheckpointError(
                f"{key} sets {name} to {settings[name]!r}, which is not supported. "
                f"Supported: {supported!r}."
            )
    return "block-scaled FP8"


def quantize(decoder: Decoder, family: Family, scheme: Scheme) -> None:
    """Embeddings, the head, norms, routers and convolutions are never quantized."""
    try:
        exempt = re.compile("|".join(_pattern(name, family) for name in scheme.exempt) or "$")
    except re.error as error:
        raise CheckpointError(f"quantization_config has a bad pattern: {error}.") from error
    chosen: dict[Projection, dict[str, bool]] = defaultdict(dict)
    for name, weight in decoder.weights().items():
        if weight.projection is not None:
            module = name.removesuffix(".weight")
            chosen[weight.projection][module] = not exempt.match(module)
    for projection, own in chosen.items():
        if any(own.values()):
            projection.quantize(scheme.kind, own)


def _pattern(name: str, family: Family) -> str:
    """A name stands for any run of whole dotted words in a module's name."""
    if name.startswith("re:"):
        return f"(?:{name.removeprefix('re:')})"
    words = re.escape(family.own_name(f".{name}.").strip(".")).replace(r"\*", ".*")
    return rf"(?:.*\.)?{words}(?:\.|$)"


def _modelopt_settings(checkpoint: Checkpoint) -> Any:
    """NVIDIA's exporter may describe the weights only in a file of its own."""
    file = checkpoint.folder / _MODELOPT_FILE
    if not file.exists():
        return None
    try:
        return json.loads(file.read_bytes())["quantization"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"Cannot read the quantization in {file}: {error!r}.") from error
