"""A whole model as GGUF: exactly the tensors that its config needs, with that config and the tokenizer."""

from __future__ import annotations

from dataclasses import replace

from ckpt_cli.core import hints
from ckpt_cli.core.containers.metadata import AVERAGE_OF
from ckpt_cli.core.dtypes import FLOAT16
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.gguf.families import FAMILIES
from ckpt_cli.core.gguf.rope import rope_of
from ckpt_cli.core.gguf.settings import ignored_settings, lost_window, metadata_of
from ckpt_cli.core.gguf.text_model import TextModel, text_model_of
from ckpt_cli.core.gguf.tokenizer import tokenizer_for
from ckpt_cli.core.gguf.types import in_types, type_keys
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, HIDDEN, QUERIES
from ckpt_cli.core.models.families.family import require_fit, with_configs_ties
from ckpt_cli.core.table.checkpoint import Checkpoint, amended
from ckpt_cli.core.transforms.cast import trained_dtype
from ckpt_cli.core.transforms.packaging import Package, PackageRequest


def gguf_model(request: PackageRequest) -> Package:
    model = require_family(request, request.config)
    rope, architecture = rope_of(model), model.family.architecture
    table = amended(request.table, notes=rope.notes, warnings=_not_followed(model, rope.ignored))
    request.gate.check(table.warnings)  # what follows would only find the consequences
    table = _with_gguf_names(model, table)
    tokenizer = tokenizer_for(request.side, model, request.source)
    is_quantized = request.quantize is not None
    dtype = request.dtype or (FLOAT16 if is_quantized else trained_dtype(request.table))
    table = amended(table, {**rope.tensors, **table.entries}, tokenizer.notes, tokenizer.problems)
    header = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": tokenizer.model_name or model.family.title,
        **type_keys(dtype, is_quantized),
        **{f"{architecture}.{key}": value for key, value in (metadata_of(model) | rope.keys).items()},
        **tokenizer.keys,
    }
    return Package(in_types(table, dtype, is_quantized), header)


def require_family(request: PackageRequest, config: ModelConfig | None) -> TextModel:
    if config is None or config.model_type is None:
        message = f"has no transformers {CONFIG} beside it, and a GGUF file needs the model's settings"
        hint = "Give the folder of the model that training began with as --base MODEL."
        raise CkptError("no-base", message, request.source.location, hint)
    model = text_model_of(config)
    if model is not None and not request.is_remote_code:
        return model
    found = f"'{config.model_type}'" + (f" ({config.class_name})" if config.class_name else "")
    if request.is_remote_code:
        found += " with code of its own"
    known = ", ".join(family.decoder_type.model_type for family in FAMILIES)
    message = f"is for {found}, and GGUF is written only for transformers' language models of {known}"
    raise UnsupportedError("model-family", message, config.location, _longer_way(request))


def _longer_way(request: PackageRequest) -> str:
    folder = request.out.parent / request.out.name.rpartition(".")[0]
    first = hints.command("export", *request.source.arguments, folder, *request.input_flags)
    if AVERAGE_OF in request.source.metadata:
        first = f"run the same command with {hints.arguments(folder)} as its output"
    words = hints.arguments(folder, "--outfile", request.out)
    return f"llama.cpp's own converter may know it: {first}, and then `python convert_hf_to_gguf.py {words}`."


def _not_followed(model: TextModel, of_rope: list[str]) -> list[Problem]:
    ignored = [*ignored_settings(model), *of_rope]
    if not ignored:
        return []
    message = f"has settings that llama.cpp ignores, so it would compute something else: {'; '.join(ignored)}"
    hint = "Serve it from a folder, with a runtime that follows them."
    if len(ignored) == 1 and (window := lost_window(model)):
        hint = f"Add `--set max_position_embeddings={window}`, for a model whose context ends there."
    return [Problem("setting-ignored", message, str(model.decoder.config.location), hint)]


def _with_gguf_names(model: TextModel, table: Checkpoint) -> Checkpoint:
    decoder, path = model.decoder, model.decoder.config.location
    if coded := [name for name, each in table.tensors.items() if each.is_quantized or each.dtype.itemsize == 1]:
        message = f"has quantized weights, which GGUF cannot hold as they are: {folded_text(coded, 3)}"
        raise UnsupportedError("quantized", message, table.location, "Export the plain weights.", tensors=coded)
    if model.family.has_square_attention and decoder.size(QUERIES) != decoder.size(HIDDEN):
        message = f"its heads do not add up to its {HIDDEN}, which llama.cpp's {model.family.architecture} needs"
        raise UnsupportedError("model-family", message, path)
    table = model.own_tensors(table)
    tensors = dict(table.tensors)
    if model.is_tied and HEAD in tensors:
        embedding = tensors.setdefault(EMBEDDING, tensors[HEAD])
        if tensors[HEAD] is embedding or tensors[HEAD].tied_to == EMBEDDING or embedding.tied_to == HEAD:
            del tensors[HEAD]  # any other head is compared with the embedding while it is written
    tensors = with_configs_ties(replace(table, entries=tensors), decoder)
    require_fit(tensors, table.absent, decoder)
    if integers := [name for name, each in tensors.items() if not each.holds_numbers]:
        raise UnsupportedError(
            "dtype", f"has weights that are not floating: {folded_text(integers, 3)}", table.location
        )
    wanted = {name: tensors[name] for name in decoder.shapes if not (name == HEAD and model.is_tied)}
    mapped = model.mapped(amended(table, wanted))
    if unplaced := [name for name in mapped.entries if name in wanted]:
        message = f"has weights for which llama.cpp has no place: {folded_text(unplaced, 3)}"
        raise UnsupportedError("unmapped", message, table.location, tensors=unplaced)
    return amended(mapped, {**mapped.entries, **{name: table.entries[name] for name in table.values}})
