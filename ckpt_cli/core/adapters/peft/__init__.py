"""PEFT's adapters: their keys, their config, their layers, and the file that `save_pretrained` writes."""

from ckpt_cli.core.adapters.peft.keys import in_adapter_file, is_adapter_key, recognise
from ckpt_cli.core.adapters.peft.saved import ADAPTER_WEIGHTS

__all__ = ["ADAPTER_WEIGHTS", "in_adapter_file", "is_adapter_key", "recognise"]
