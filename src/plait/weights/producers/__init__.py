"""A file for each library that quantizes checkpoints: its config, its exemptions, its packing."""

from collections.abc import Callable
from pathlib import Path

from plait.config.checkpoint import Checkpoint, read_json
from plait.errors import ConfigError
from plait.weights.formats.base import Format
from plait.weights.formats.dense import DENSE
from plait.weights.formats.fp8 import Fp8WhileLoading
from plait.weights.producers import auto_round, awq, compressed_tensors, gptq, modelopt, qwen
from plait.weights.producers.base import Names, Scheme, Settings, is_head

PRODUCERS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": auto_round.read,
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": qwen.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
}
"""By `quant_method`."""

_MODELOPT_FILE = "hf_quant_config.json"
_GPTQ_FILE = "quantize_config.json"
# They set a delta net's gates, are tiny, and stay unquantized in published checkpoints too.
_GATES = ".in_proj_a", ".in_proj_b", ".in_proj_ba", ".b_proj", ".f_a_proj", ".g_a_proj"


def stored_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """Refuses whatever cannot be run."""
    settings = _settings_of(checkpoint)
    if settings is None:
        return None
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings.values else None)
    if not isinstance(method, str) or method not in PRODUCERS:
        raise settings.refusal("quant_method", ", ".join(map(repr, PRODUCERS)))
    return PRODUCERS[method](settings)


def settings_files(checkpoint: Checkpoint) -> list[Path]:
    """Besides `config.json`: those that say what the stored weights mean."""
    return [file] if (file := _settings_file(checkpoint)) else []


def scheme_while_loading(checkpoint: Checkpoint) -> Scheme:
    """For `--quantize fp8`."""
    if settings := _settings_of(checkpoint):
        raise ConfigError(
            f"--quantize needs an unquantized checkpoint, but this one has {settings.where}. "
            "Leave the option out to run it as it is."
        )

    def format_of(names: Names) -> Format:
        exempt = is_head(names) or names[0].endswith(_GATES)
        return DENSE if exempt else Fp8WhileLoading(quantized_input=True)

    return format_of


def _settings_of(checkpoint: Checkpoint) -> Settings | None:
    if not (file := _settings_file(checkpoint)):
        return _in_config(checkpoint)
    if file.name == _MODELOPT_FILE:
        return Settings(file.name, read_json(file)).section("quantization")
    # AutoGPTQ did not always name the method.
    return Settings(file.name, {"quant_method": "gptq"} | read_json(file))


def _in_config(checkpoint: Checkpoint) -> Settings | None:
    given = checkpoint.setting("quantization_config")
    return Settings.of("quantization_config", given) if given else None


def _settings_file(checkpoint: Checkpoint) -> Path | None:
    """ModelOpt and AutoGPTQ may describe the weights only there. ModelOpt also says more there."""
    names = [_MODELOPT_FILE, _GPTQ_FILE]
    if settings := _in_config(checkpoint):
        names = [_MODELOPT_FILE] if settings.get("quant_method") in (None, "modelopt") else []
    return next(filter(Path.exists, map(checkpoint.folder.joinpath, names)), None)
