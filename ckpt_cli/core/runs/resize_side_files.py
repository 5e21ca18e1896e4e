"""The files that come along unchanged: a pipeline's layers, experts, and what a framework keeps beside the tag."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckpt_cli.core.containers.copies import files_below
from ckpt_cli.core.errors import some_of
from ckpt_cli.core.frameworks.huggingface import checkpoint_number, side_files_in
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.deepspeed.tag_files import SWAP_FOLDER, TagFiles, holds_tag_files, is_tag_file
from ckpt_cli.core.layouts.deepspeed.write.options import Remarks
from ckpt_cli.core.publish.staging import SUFFIX
from ckpt_cli.core.runs.locate import LATEST_FILES, Source

_BESIDE_ANY_TAG = ("zero_to_fp32.py", "zero_to_torch.py", "restore_ckpt.pt")
_RANDOM_STATE = re.compile(r"rng_state(?:_(\d{1,9}))?\.pth|random_states_(\d{1,9})\.pkl")
_ACCELERATE_TAG = re.compile(r"pytorch_model(_\d+)?")


def inside_tag(tag: TagFiles) -> dict[str, Location]:
    """What the tag folder holds that does not depend on the partitioning, the user's own files included."""
    kept = [layer for layers in tag.layers.values() for layer in layers.values()]
    kept += [*tag.experts.values(), *tag.expert_optimizers.values()]
    own = [name for name in tag.folder.listing() if not is_tag_file(name) and name != SWAP_FOLDER]
    return {location.name: location for location in kept} | _below(tag.folder, own)


def sibling_tags(source: Source, framework: str | None) -> list[Source]:
    """accelerate saves each of its models as a tag, and loads them all."""
    if framework != "accelerate" or not _ACCELERATE_TAG.fullmatch(source.name):
        return []
    folder = source.save_folder
    names = [name for name in folder.listing() if _ACCELERATE_TAG.fullmatch(name) and name != source.name]
    return [Source(source.kind, folder / name, name, folder) for name in names if (folder / name).is_folder()]


def beside_tag(
    source: Source, framework: str | None, processes: int, to: Location, remarks: Remarks
) -> dict[str, Location]:
    folder = source.save_folder
    listing = folder.listing()
    if framework not in ("trainer", "accelerate"):
        # A plain save folder serves all its tags and may hold anything, so only what is known comes along.
        known = {name: folder / name for name in _BESIDE_ANY_TAG if name in listing}
        found = known | side_files_in([folder])
        left = [name for name in listing if not listing[name].is_folder and name not in (*found, *LATEST_FILES)]
        if left and listing.keys() & set(LATEST_FILES):
            remarks.notes.append(f"Left behind, as no part of the checkpoint: {some_of(left)}.")
        return found

    def belongs(name: str) -> bool:
        if not listing[name].is_folder:
            return name not in LATEST_FILES and not _RANDOM_STATE.fullmatch(name)
        inner = folder / name
        is_output = not (to.is_remote or inner.is_remote) and to.real_path().is_relative_to(inner.real_path())
        is_checkpoint = checkpoint_number(name) is not None or "latest" in (held := inner.listing())
        return not (is_output or is_checkpoint or holds_tag_files(held) or name.endswith(SUFFIX))

    return _below(folder, list(filter(belongs, listing))) | _random_states(folder, list(listing), processes, remarks)


def _random_states(folder: Location, names: Sequence[str], processes: int, remarks: Remarks) -> dict[str, Location]:
    """One file for each process of the new run. Processes that the old run lacked take the others' in turn."""
    found = {}
    for prefix in ("rng_state", "random_states"):
        matches = (_RANDOM_STATE.fullmatch(name) for name in names if name.startswith(prefix))
        saved = {int(match[1] or match[2] or 0): folder / match[0] for match in matches if match}
        donors = [saved[process] for process in sorted(saved)]
        for process in range(processes) if saved else ():
            trainers = "rng_state.pth" if processes == 1 else f"rng_state_{process}.pth"
            name = trainers if prefix == "rng_state" else f"random_states_{process}.pkl"
            found[name] = saved.get(process, donors[process % len(donors)])
        if saved and saved.keys() != set(range(processes)):
            remarks.notes.append("Random states are per process, so dropout will not draw as the old run would have.")
    return found


def _below(folder: Location, names: Sequence[str]) -> dict[str, Location]:
    return dict(each for name in names for each in files_below(folder / name, name))
