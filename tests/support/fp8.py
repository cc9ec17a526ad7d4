"""Block-scaled 8-bit copies of tiny checkpoints."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
PROJECTION = re.compile(r"_proj\w*\.weight$")


def with_config(model, folder, **changes):
    folder.mkdir(exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def quantized(model, folder, exempt):
    """An FP8 copy of `model`, and a float32 one that holds exactly the same numbers."""
    narrow, wide = (load_file(model / "model.safetensors") for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for name, weight in list(wide.items()):
        if PROJECTION.search(name) and not any(word in name for word in exempt):
            peaks = F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
            # Far apart, so that a scale on the wrong block shows.
            scales = peaks / 448 * (1 + 3 * torch.rand(peaks.shape, generator=generator))
            each = scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
            narrow[name] = (weight / each).to(torch.float8_e4m3fn)
            narrow[f"{name}_scale_inv"], wide[name] = scales, narrow[name].float() * each
    settings = FP8 | dict(modules_to_not_convert=exempt)
    folders = (
        with_config(model, folder / "narrow", quantization_config=settings),
        with_config(model, folder / "wide"),
    )
    for weights, own in zip((narrow, wide), folders, strict=True):
        save_file(weights, own / "model.safetensors", metadata={"format": "pt"})
    return folders
