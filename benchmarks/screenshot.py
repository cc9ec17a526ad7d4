"""The first token of a turn that adds a screenshot to a cached conversation, on random weights.

Usage: python benchmarks/screenshot.py [--shape SHAPE] [--context TOKENS] [FLAG OF THE ENGINE ...]

It is compared with the vision tower and as many tokens of text, each timed alone.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from dataclasses import replace

import numpy as np
import torch
from filling import random_contexts
from PIL import Image as Picture
from shapes import SHAPES, write_shape

from plait.bench.steady import Workload
from plait.build import build_engine
from plait.cli.flags import add_options, options_from, positive
from plait.config.checkpoint import Checkpoint
from plait.scheduler.images import Image
from plait.text.images.patches import Patcher

# Those of Qwen3.5-27B and larger.
TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
PROCESSOR = {
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
TEXT_TOKENS, RUNS = 30, 5


def with_tower(folder, layers):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= TOWER | {"depth": layers or TOWER["depth"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def screenshot(width, height):
    """Flat areas with some noise, so that the file has a real screenshot's size."""
    pixels = np.full((height, width, 3), 240, np.uint8)
    pixels[::20] = np.random.default_rng(0).integers(256, size=pixels[::20].shape)
    Picture.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def median_ms(run):
    times = []
    for _ in range(RUNS + 1):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times[1:]) * 1e3, 1)


def measure(checkpoint, options, args):
    built, patcher = build_engine(checkpoint, options), Patcher(checkpoint)
    engine, work, tower = (
        built.engine,
        Workload(built.engine, built.info.vocab_size),
        built.executor.decoder.vision,
    )
    file = screenshot(args.width, args.height)
    grid, patches = patcher.cut(file)
    with random_contexts(built):
        engine.add(history := work.request(args.context, 1))
        work.drain()

    def turn(has_image):
        new = work.request(grid.num_tokens + TEXT_TOKENS, 1)
        images = (Image(args.context + 8, *grid, b"%d" % new.id),) * has_image
        cached = engine.cache.totals.cached
        engine.add(replace(new, prompt=np.concatenate([history.prompt, new.prompt]), images=images))
        while engine.busy:
            for wanted in progress.wanted_images if (progress := engine.step()) else ():
                engine.supply_image(*wanted, patches)
        assert engine.cache.totals.cached - cached >= args.context - 1, "the history was evicted"

    @torch.inference_mode()
    def encode():
        tower(on_device, *grid).sum().item()

    on_device = torch.tensor(patches, device=built.executor.device)
    times = {
        "decode_ms": median_ms(lambda: patcher.cut(file)),
        "tower_ms": median_ms(encode),
        "text_turn_ms": median_ms(lambda: turn(False)),
        "image_turn_ms": median_ms(lambda: turn(True)),
    }
    alone = times["tower_ms"] + times["text_turn_ms"]
    return times | {
        "image_tokens": grid.num_tokens,
        "over_both_alone": round(times["image_turn_ms"] / alone, 3),
        "with_decoding": round((times["image_turn_ms"] + times["decode_ms"]) / alone, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="27B-FP8")
    parser.add_argument("--layers", type=positive, help="cut the model and its tower to this many")
    for name, default in {"context": 65536, "width": 1920, "height": 1080}.items():
        parser.add_argument(f"--{name}", type=positive, default=default)
    args, flags = parser.parse_known_args()
    add_options(engine_parser := argparse.ArgumentParser(allow_abbrev=False))
    with tempfile.TemporaryDirectory() as folder:
        model = str(with_tower(write_shape(args.shape, folder, args.layers), args.layers))
        options = options_from(engine_parser.parse_args([model, *flags, "--load-format", "dummy"]))
        print(
            json.dumps(
                {"shape": args.shape} | measure(Checkpoint.open(model, options), options, args)
            )
        )


if __name__ == "__main__":
    main()
