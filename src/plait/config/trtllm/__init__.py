"""TensorRT-LLM's option files, read as plait's options. Nothing else knows its vocabulary."""

from plait.config.trtllm.disaggregated import is_disaggregated, route_settings
from plait.config.trtllm.engine import translate
from plait.config.trtllm.entries import Layer
from plait.config.trtllm.model import notes_for_model

__all__ = ["Layer", "is_disaggregated", "notes_for_model", "route_settings", "translate"]
