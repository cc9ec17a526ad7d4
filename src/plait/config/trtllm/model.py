"""The part of the report that has to wait for the model and the device."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from plait.config.origins import Note
from plait.errors import ConfigError

if TYPE_CHECKING:
    from plait.cache import CacheSpec
    from plait.config.options import Options

_SPLIT = ("state_share", "avg_seq_len")
_TIERS = ("host_cache", "disk_cache", "disk_cache_size")


def notes_for_model(
    options: "Options", spec: "CacheSpec", device: str, setting: Callable[[str], object]
) -> list[Note]:
    """`setting` looks a name up in config.json."""
    origins = options.origins
    for key, wanted in origins.expected:
        if (found := setting(key.rpartition(".")[2])) != wanted:
            raise ConfigError(
                f"{key} is {wanted}, but config.json has {found}. plait follows the checkpoint, "
                "so ignoring the key would change results."
            )
    idle: dict[str, tuple[str, ...]] = {}
    if device == "cpu":
        idle["the model runs on a CPU"] = ("cache_fraction",)
    if not spec.state_bytes:
        of_states = ("elastic", "snapshots", "snapshot_interval", "snapshot_offsets", "state_dtype")
        idle["this model has no recurrent layer"] = (*of_states, *_SPLIT)
    elif not spec.kv_bytes_per_token:
        idle["this model has no attention layer"] = ("cache_tokens", "kv_dtype", *_SPLIT)
    if spec.state_bytes and not options.saves_snapshots:
        if options.prefix_cache:
            idle["no snapshots are saved, so nothing is reused"] = ("prefix_cache", *_TIERS)
        if not options.elastic:
            idle["without reuse, a fixed state pool has one state for each request"] = _SPLIT
    reasons = {key: why for why, names in idle.items() for key in origins.keys_of(*names)}
    said = {note.key for note in origins.notes}
    return [Note(key, why) for key, why in reasons.items() if key not in said]
