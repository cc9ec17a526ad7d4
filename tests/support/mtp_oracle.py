"""An MTP head from transformers' own layers, with no cache."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


class MtpOracle:
    """The head's layer and norm are loaded as a model of one layer."""

    def __init__(self, folder, target):
        weights, config = (
            load_file(folder / "model.safetensors"),
            json.loads((folder / "config.json").read_text()),
        )
        at = f"model.layers.{config['num_hidden_layers']}."
        block, names = at, [at + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        self._centre = "mtp.fc.weight" in weights
        if self._centre:
            block = "mtp.layers.0."
            names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        *self._own, norm = (weights.pop(f"{name}.weight") for name in names)
        kept = {
            "model.layers.0." + k.removeprefix(block): w
            for k, w in weights.items()
            if k.startswith(block)
        }
        kept |= {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        config |= {
            key: config[key][-1:] for key in ("layer_types", "mlp_layer_types") if config.get(key)
        }
        config |= dict(num_hidden_layers=1, first_k_dense_replace=0)
        with tempfile.TemporaryDirectory() as own:
            save_file(
                kept | {"model.norm.weight": norm}, Path(own, "model.safetensors"), {"format": "pt"}
            )
            Path(own, "config.json").write_text(json.dumps(config))
            self._head = AutoModelForCausalLM.from_pretrained(own, dtype=torch.float32).eval()
        self._target, self._eps = target, config["rms_norm_eps"]

    @torch.inference_mode()
    def drafts(self, tokens, count):
        """The guesses at what follows `tokens`, each made from the one before."""
        ids, (embedding_gain, hidden_gain, projection) = torch.tensor(tokens), self._own
        hidden = self._target.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        for _ in range(count):
            parts = (
                (self._target.model.embed_tokens(ids[1:]), embedding_gain),
                (hidden, hidden_gain),
            )
            normed = [
                torch.rms_norm(x, x.shape[1:], gain + self._centre, self._eps) for x, gain in parts
            ]
            inputs = torch.cat(normed, 1) @ projection.T
            last = self._head.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[
                0, -1:
            ]
            ids = torch.cat([ids, self._head.lm_head(last).argmax(1)])
            hidden = torch.cat([hidden, last])
        return ids[-count:].tolist()
