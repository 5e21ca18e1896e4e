"""The flags of the commands that write weights: `convert-zero`, `average` and `load-mismatch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpt_cli.core.dtypes import DType, precision_named
from ckpt_cli.core.formatting import parse_size
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.kinds import INCOMPLETE
from ckpt_cli.core.models.assignments import parse_assignments
from ckpt_cli.core.options.flag import (
    KEYS,
    READING,
    WRITING,
    Flag,
    InPython,
    Number,
    OneOf,
    Parsed,
    Path,
    PathLike,
    Switch,
    Text,
    Texts,
    WholeNumber,
)
from ckpt_cli.core.options.shared import GateFlags, KeyFlags, NodeFlags, ReadFlags, StreamFlags, WriteFlags

if TYPE_CHECKING:
    from ckpt_cli.core.publish.bundle import Workers
    from ckpt_cli.core.publish.write import WriteOptions
    from ckpt_cli.core.table.gate import Gate


class Assignments(Flag[Mapping[str, object] | Sequence[str] | None, Mapping[str, object]]):
    """It may be repeated. In Python it also takes a dict."""

    shell_type, default = list[str] | None, ()

    def parse(self, value: Any) -> Mapping[str, object]:
        return parse_assignments(value)


class ExportFlags(ReadFlags, KeyFlags, WriteFlags, GateFlags, StreamFlags):
    dtype: Parsed[object, DType] = Parsed(
        precision_named, "Of floating tensors. By default fp32; for a merge, the base's.", "fp32|bf16|fp16"
    )
    quantize: Parsed[str, str] = Parsed(
        str.lower, "Store the weights in fewer bits: fp8-block or fp8-channel, or q8_0 for GGUF.", "SCHEME"
    )
    dequantize: Switch = Switch("Write quantized weights as the numbers that they stand for.")
    format: Parsed[str, str] = Parsed(
        str.lower, "safetensors, torch, lightning, peft, gguf or gguf-lora. By default, what OUT's name says.", "FORMAT"
    )
    max_shard_size: Parsed[str | int, int] = Parsed(
        lambda size: parse_size(str(size)),
        "Of each file in a folder. By default 5GB.",
        "SIZE",
        aliases=["--max_shard_size"],
    )
    names: OneOf = OneOf(
        "As save_pretrained writes them, or as the run held them. A safetensors model folder gets hub names.",
        "hub|state-dict",
        KEYS,
    )
    tied: OneOf = OneOf(
        "Write a tied weight under every name, or only its first. Hub names choose one.", "copy|drop", KEYS
    )
    base: Parsed[PathLike, Location] = Parsed(
        input_location, "Supplies weights that were never saved, and the config and tokenizer.", "MODEL", READING
    )
    new_keys: Texts = Texts(
        "With --base: trained keys that the base lacks, such as a head. Repeatable.", "GLOB", READING
    )
    allow_missing: Switch = Switch("Write the rest when some keys have no values.", group=READING)
    side_file: Texts = Texts("Also copy these files into a model's folder. Repeatable.", "GLOB", WRITING)
    set: Assignments = Assignments(
        'Set a value in the output\'s config, such as id2label=\'["no", "yes"]\'. Repeatable.', "KEY=VALUE", WRITING
    )
    config: Path = Path("The output's config.json, in place of any other.", "FILE", WRITING)
    strict: Switch = Switch("On any warning, write nothing and exit 1.", group=WRITING)
    dry_run: Switch = Switch("Show the files, their sizes and the free space.", group=WRITING)

    @property
    def gate(self) -> Gate:
        return replace(super().gate, strict=self.strict).accepting(INCOMPLETE if self.allow_missing else ())


class ConvertOptions(ExportFlags, NodeFlags):
    """The pipeline takes this record. Other commands fill in the flags that they share with it."""

    is_for_shipping = False

    all_tags: Switch = Switch("Convert each checkpoint that has no output yet. OUT has {step} or {tag}.", group=READING)
    merge_lora: Switch = Switch("Add a LoRA adapter to its base, and write a plain model.")
    adapter: Text = Text("Which of several PEFT adapters.", "NAME")
    adapter_config: Path = Path("The adapter_config.json, if it is not beside SRC.", "PATH")
    exclude_frozen_parameters: Switch = Switch(
        "Leave out frozen weights.", group=KEYS, aliases=["--exclude_frozen_parameters"]
    )
    no_crc: Switch = Switch("Do not check CRCs; corruption then passes through.", group=READING)
    workers: InPython[Workers] = InPython("The processes that share the output's shards.")

    @property
    def write(self) -> WriteOptions:
        from ckpt_cli.core.publish.bundle import OneWorker

        write = self.writing(replace(self.stream, check_crc=not self.no_crc))
        return replace(write, dry_run=self.dry_run, workers=self.workers or OneWorker())


class ShippingOptions(ConvertOptions):
    """`export` has the flags of `convert-zero`, and other defaults."""

    is_for_shipping = True
    dtype: Parsed[object, DType] = Parsed(
        precision_named, "Of floating tensors. By default the one that the model was trained in.", "fp32|bf16|fp16"
    )
    merge_lora: Switch = Switch("Insist on a LoRA adapter. One that is there is merged anyway, but for --format peft.")


class AverageOptions(ExportFlags):
    output: Path = Path("A file or a folder, as for convert-zero.", "OUT", aliases=["-o"], is_required=True)
    last: WholeNumber = WholeNumber("Take the run's newest N checkpoints.", "N", least=2)
    weights: Flag[str | Sequence[float] | None, str | Sequence[float] | None] = Flag(
        "One for each checkpoint. They are divided by their sum.", "1,1,2"
    )


class MismatchOptions(ReadFlags, NodeFlags, KeyFlags, WriteFlags, GateFlags, StreamFlags):
    auto_rename: Switch = Switch("Apply the unambiguous renames.")
    min_coverage: Number = Number("Pass if this share of the model's parameters loads.", "0.95")
    resize: Switch = Switch("Where shapes differ, copy the overlap and take the rest from MODEL.")
    post_process: Text = Text("First run this on the whole state dict.", "MODULE:FUNCTION")
    output: Path = Path("Write what loads, as a file or a folder.", "OUT", WRITING, aliases=["-o"])
    fill: Switch = Switch("With --output: take missing tensors from MODEL.", group=WRITING)
    model_tag: Text = Text("Read this tag of MODEL.", "TAG", READING)
    model_key: Text = Text("Where the weights are inside MODEL.", "A.B", READING)
