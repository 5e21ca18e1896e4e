"""transformers 5 holds many models in memory under other names than it saves, with experts fused.

This package maps a table from either naming to the other. Its rules are data, which scripts/hub_names derives.
"""

from ckpt_cli.core.models.hub_names.mapping import to_hub, to_state_dict

__all__ = ["to_hub", "to_state_dict"]
