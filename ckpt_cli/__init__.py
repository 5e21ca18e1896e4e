"""Inspect, convert, compare and restore training checkpoints. Names are imported when first used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ckpt_cli.api import average as average
    from ckpt_cli.api import convert as convert
    from ckpt_cli.api import diff as diff
    from ckpt_cli.api import inspect as inspect
    from ckpt_cli.api import open_checkpoint as open_checkpoint
    from ckpt_cli.api import prune as prune
    from ckpt_cli.api import restore as restore
    from ckpt_cli.core.adapters.finding import MergeSummary as MergeSummary
    from ckpt_cli.core.containers.nodes import Global as Global
    from ckpt_cli.core.containers.nodes import Instance as Instance
    from ckpt_cli.core.dtypes import DType as DType
    from ckpt_cli.core.errors import CkptError as CkptError
    from ckpt_cli.core.errors import DamagedError as DamagedError
    from ckpt_cli.core.errors import Problem as Problem
    from ckpt_cli.core.errors import RefusedError as RefusedError
    from ckpt_cli.core.errors import StrictError as StrictError
    from ckpt_cli.core.errors import UnsupportedError as UnsupportedError
    from ckpt_cli.core.health.verify import Verification as Verification
    from ckpt_cli.core.io.location import File as File
    from ckpt_cli.core.io.location import Location as Location
    from ckpt_cli.core.matching.edits import Edit as Edit
    from ckpt_cli.core.matching.renames import Rename as Rename
    from ckpt_cli.core.matching.report import Cause as Cause
    from ckpt_cli.core.matching.report import Group as Group
    from ckpt_cli.core.matching.report import Key as Key
    from ckpt_cli.core.matching.report import Match as Match
    from ckpt_cli.core.matching.report import OtherDtype as OtherDtype
    from ckpt_cli.core.matching.report import OtherShape as OtherShape
    from ckpt_cli.core.operations.all_tags import RunConversion as RunConversion
    from ckpt_cli.core.operations.all_tags import TagOutput as TagOutput
    from ckpt_cli.core.operations.average import AveragedInput as AveragedInput
    from ckpt_cli.core.operations.average import Averaging as Averaging
    from ckpt_cli.core.operations.convert import Conversion as Conversion
    from ckpt_cli.core.operations.diff.numbers import Difference as Difference
    from ckpt_cli.core.operations.diff.numbers import Tolerance as Tolerance
    from ckpt_cli.core.operations.diff.report import ArgumentsDiff as ArgumentsDiff
    from ckpt_cli.core.operations.diff.report import ChangedArgument as ChangedArgument
    from ckpt_cli.core.operations.diff.report import Compared as Compared
    from ckpt_cli.core.operations.diff.report import DtypePair as DtypePair
    from ckpt_cli.core.operations.diff.report import Layer as Layer
    from ckpt_cli.core.operations.diff.report import OneSided as OneSided
    from ckpt_cli.core.operations.diff.report import ShapePair as ShapePair
    from ckpt_cli.core.operations.diff.report import SideRename as SideRename
    from ckpt_cli.core.operations.diff.report import StateDiff as StateDiff
    from ckpt_cli.core.operations.diff.report import Strictness as Strictness
    from ckpt_cli.core.operations.diff.report import Unread as Unread
    from ckpt_cli.core.operations.diff.report import Verdict as Verdict
    from ckpt_cli.core.operations.diff.settings import ChangedSetting as ChangedSetting
    from ckpt_cli.core.operations.diff.settings import SettingsDiff as SettingsDiff
    from ckpt_cli.core.operations.export import WrittenFile as WrittenFile
    from ckpt_cli.core.operations.inspect.adapters import AdapterSummary as AdapterSummary
    from ckpt_cli.core.operations.inspect.history import History as History
    from ckpt_cli.core.operations.inspect.history import LayerHistory as LayerHistory
    from ckpt_cli.core.operations.inspect.history import LoggedLoss as LoggedLoss
    from ckpt_cli.core.operations.inspect.history import Moment as Moment
    from ckpt_cli.core.operations.inspect.statistics import Statistics as Statistics
    from ckpt_cli.core.operations.inspect.summary import Count as Count
    from ckpt_cli.core.operations.inspect.summary import Inspection as Inspection
    from ckpt_cli.core.operations.inspect.summary import MissingWeight as MissingWeight
    from ckpt_cli.core.operations.inspect.summary import OptimizerSummary as OptimizerSummary
    from ckpt_cli.core.operations.inspect.summary import ParameterGroup as ParameterGroup
    from ckpt_cli.core.operations.inspect.summary import TensorSummary as TensorSummary
    from ckpt_cli.core.operations.prune.operation import Pruned as Pruned
    from ckpt_cli.core.operations.prune.operation import Pruning as Pruning
    from ckpt_cli.core.operations.restore import Restoration as Restoration
    from ckpt_cli.core.operations.restore_arguments import ArgumentCheck as ArgumentCheck
    from ckpt_cli.core.operations.restore_arguments import NewArgument as NewArgument
    from ckpt_cli.core.publish.bundle import Workers as Workers
    from ckpt_cli.core.records import as_json as as_json
    from ckpt_cli.core.runs.choose import Skipped as Skipped
    from ckpt_cli.core.runs.levels import Level as Level
    from ckpt_cli.core.runs.repairs import Action as Action
    from ckpt_cli.core.runs.status import State as State
    from ckpt_cli.core.runs.status import Status as Status
    from ckpt_cli.core.stream.engine import Progress as Progress
    from ckpt_cli.core.table.checkpoint import Absent as Absent
    from ckpt_cli.core.table.checkpoint import Checkpoint as Checkpoint
    from ckpt_cli.core.table.checkpoint import Job as Job
    from ckpt_cli.core.table.checkpoint import Role as Role
    from ckpt_cli.core.table.checkpoint import Tensor as Tensor
    from ckpt_cli.core.table.checkpoint import Training as Training
    from ckpt_cli.core.table.checkpoint import Value as Value
    from ckpt_cli.live.lazy import LazyTensor as LazyTensor
    from ckpt_cli.live.load_into import load_into as load_into
    from ckpt_cli.live.loading import load_checkpoint as load_checkpoint
    from ckpt_cli.live.loading import load_state_dict as load_state_dict
    from ckpt_cli.live.objects import object_to_tensor as object_to_tensor
    from ckpt_cli.live.objects import tensor_to_object as tensor_to_object
    from ckpt_cli.live.restorer import Restorer as Restorer
    from ckpt_cli.live.resume import Resumed as Resumed
    from ckpt_cli.live.resume import resume as resume
    from ckpt_cli.live.save import save as save

_NAMES = {
    "api": "average convert diff inspect open_checkpoint prune restore",
    "core.checkpoint": "Absent Checkpoint Job Role Tensor Training Value",
    "core.containers.nodes": "Global Instance",
    "core.dtypes": "DType",
    "core.errors": "CkptError DamagedError Problem RefusedError StrictError UnsupportedError",
    "core.health.verify": "Verification",
    "core.io.location": "File Location",
    "core.matching.edits": "Edit",
    "core.matching.renames": "Rename",
    "core.matching.report": "Cause Group Key Match OtherDtype OtherShape",
    "core.operations.adapters": "MergeSummary",
    "core.operations.all_tags": "RunConversion TagOutput",
    "core.operations.average": "AveragedInput Averaging",
    "core.operations.convert": "Conversion",
    "core.operations.diff.numbers": "Difference Tolerance",
    "core.operations.diff.report": (
        "ArgumentsDiff ChangedArgument Compared DtypePair Layer OneSided ShapePair SideRename StateDiff"
        " Strictness Unread Verdict"
    ),
    "core.operations.diff.settings": "ChangedSetting SettingsDiff",
    "core.operations.export": "WrittenFile",
    "core.operations.inspect.adapters": "AdapterSummary",
    "core.operations.inspect.history": "History LayerHistory LoggedLoss Moment",
    "core.operations.inspect.statistics": "Statistics",
    "core.operations.inspect.summary": ("Count Inspection MissingWeight OptimizerSummary ParameterGroup TensorSummary"),
    "core.operations.prune.operation": "Pruned Pruning",
    "core.operations.restore": "Restoration",
    "core.operations.restore_arguments": "ArgumentCheck NewArgument",
    "core.publish.bundle": "Workers",
    "core.records": "as_json",
    "core.runs.choose": "Skipped",
    "core.runs.levels": "Level",
    "core.runs.repairs": "Action",
    "core.runs.status": "State Status",
    "core.stream.engine": "Progress",
    "live.lazy": "LazyTensor",
    "live.load_into": "load_into",
    "live.loading": "load_checkpoint load_state_dict",
    "live.objects": "object_to_tensor tensor_to_object",
    "live.restorer": "Restorer",
    "live.resume": "Resumed resume",
    "live.save": "save",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ckpt_cli' has no attribute '{name}'")
    return getattr(import_module(f"ckpt_cli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
