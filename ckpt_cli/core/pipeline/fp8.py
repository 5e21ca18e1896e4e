"""The step that quantizes a model's folder to FP8, once its names are final."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.models.config import CONFIG
from ckpt_cli.core.pipeline import loader
from ckpt_cli.core.pipeline.codes import with_quantization
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.quantization.writing import in_fp8


def quantize(draft: Draft) -> Draft:
    """Nothing has been cast yet, so the codes are made of the masters. The other weights are cast here."""
    scheme, config = draft.fp8, draft.config
    if scheme is None or draft.is_unmerged_adapter:
        return draft
    if config is None or config.model_type is None:
        message = f"--quantize {scheme.value} needs a transformers {CONFIG}, and there is none beside the checkpoint"
        raise CkptError("usage", message, draft.table.location, "--base FOLDER gives one.")
    model = in_fp8(draft.table, config, scheme)
    return loader.cast(with_quantization(replace(draft, table=model.table, matrices=model.matrices), model.settings))
