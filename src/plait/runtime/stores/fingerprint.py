"""Hashes everything that cached bytes depend on, so that another model's are never read."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from plait.cache.spec import CacheSpec
from plait.config.checkpoint import Checkpoint
from plait.config.features import skip_factors
from plait.config.options import Options
from plait.config.parallel import Parallel, count_ranks
from plait.config.settings import Precision
from plait.weights.producers import settings_files, stored_scheme

_READ_BYTES = 16 << 20


def fingerprint(
    checkpoint: Checkpoint,
    spec: CacheSpec,
    precision: Precision,
    options: Options,
    parallel: Parallel,
) -> str:
    weights = _weights(checkpoint, precision, options)
    layout = [(array.name, int(array.kind), array.shape, array.dtype) for array in spec.arrays]
    facts = [weights, checkpoint.config, precision.dtype, layout, spec.page_size]
    if options.sparse_attention == "skip_softmax":
        # What it caches is approximate, and must not reach a later engine that is exact.
        facts.append(skip_factors(options))
    if len(parallel.places) > 1:
        facts.append([parallel.partition, parallel.tp])
    return xxh3_128(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def fingerprint_of_model(checkpoint: Checkpoint, precision: Precision, options: Options) -> str:
    facts = [_weights(checkpoint, precision, options), checkpoint.config]
    if options.load_format == "dummy" and count_ranks(options) > 1:
        # Each rank draws its own random weights, so they depend on the parallel layout.
        facts.append([str(options.tp), str(options.pp), str(options.pp_partition), str(options.dp)])
    return xxh3_128(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _weights(checkpoint: Checkpoint, precision: Precision, options: Options) -> list[str]:
    """Hashes every byte of the weights, since a fine-tune may change only a few."""
    quantizes = options.quantize and not stored_scheme(checkpoint)
    changes = [f"quantized to {options.quantize}"] if quantizes else []
    on_gpu = precision.device == "cuda" and precision.dtype != "float32"
    if on_gpu and not options.fp8_activations and (changes or stored_scheme(checkpoint)):
        changes.append("unquantized activations")
    if options.load_format == "dummy":
        return ["random weights", precision.device, *changes]
    files = *checkpoint.weight_files(), *settings_files(checkpoint)
    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(_hash_file, files), *changes]


def _hash_file(path: Path) -> str:
    digest = xxh3_128()
    with path.open("rb") as file:
        while part := file.read(_READ_BYTES):
            digest.update(part)
    return digest.hexdigest()
