"""Lets old DeepSpeed and Lightning releases run on a newer torch, numpy and Python.

The shims bring back names that were removed. None touches partitioning or saving.
"""

import collections
import collections.abc
import contextlib
import functools
import importlib.metadata
import logging
import math
import os
import sys
import types

import numpy
import torch


def release(package="deepspeed"):
    return tuple(int(part) for part in importlib.metadata.version(package).split(".")[:2])


def _module(name, **names):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(names)
    return sys.modules[name]


def _restore(owner, **names):
    for name, value in names.items():
        if name not in vars(owner):
            setattr(owner, name, value)


def _hide_collectives_from_autograd():
    """Unlike NCCL, gloo writes a GPU result with an in-place copy, which autograd refuses for a parameter."""

    def detach(value):
        if isinstance(value, (list, tuple)):
            return [detach(item) for item in value]
        return value.detach() if torch.is_tensor(value) else value

    def detaching(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            return function(*detach(args), **{name: detach(value) for name, value in kwargs.items()})

        return call

    for owner in (torch.distributed, torch.distributed.distributed_c10d):
        for name in (
            "broadcast",
            "all_reduce",
            "reduce",
            "all_gather",
            "all_gather_into_tensor",
            "_all_gather_base",
            "reduce_scatter",
            "reduce_scatter_tensor",
            "_reduce_scatter_base",
        ):
            if hasattr(owner, name):
                setattr(owner, name, detaching(getattr(owner, name)))


def start_deepspeed():
    """Import whichever release is first on the path, with the shims that it needs, and join the other ranks."""
    _hide_collectives_from_autograd()
    if release() < (0, 17):
        import setuptools  # noqa: F401  (provides distutils)
        from torch.distributed import distributed_c10d as c10d
        from torch.distributed.elastic.agent.server import api

        sys.modules["triton"] = None  # its old kernels are optional and no longer import
        if not hasattr(torch, "_six"):
            torch._six = _module("torch._six", inf=math.inf, string_classes=(str, bytes))
        _restore(c10d, _get_global_rank=getattr(c10d, "get_global_rank", None))
        _restore(api, log=logging.getLogger(api.__name__), _get_socket_with_port=None)
        _restore(numpy, BUFSIZE=8192, Inf=math.inf)
        _restore(collections, Mapping=collections.abc.Mapping, Sequence=collections.abc.Sequence)
        _restore(torch.cuda, memory_cached=torch.cuda.memory_reserved, max_memory_cached=torch.cuda.max_memory_reserved)
    if release() < (0, 6):
        _module("tensorboardX", SummaryWriter=None)
    if release() < (0, 7):  # Lightning of that time imports TensorBoard whether it logs or not
        _module("torch.utils.tensorboard", SummaryWriter=object)
        _module("torch.utils.tensorboard.summary", hparams=None)
        schedulers = torch.optim.lr_scheduler  # and knows schedulers by their former base class
        schedulers._LRScheduler = getattr(schedulers, "LRScheduler", schedulers._LRScheduler)

    import deepspeed
    import deepspeed.ops.op_builder

    if hasattr(deepspeed.ops.op_builder, "UtilsBuilder"):
        # These compile a C++ wrapper around torch's flatten and unflatten. Call torch's directly.
        deepspeed.ops.op_builder.UtilsBuilder.load = lambda *a, **k: types.SimpleNamespace(
            flatten=torch._utils._flatten_dense_tensors, unflatten=torch._utils._unflatten_dense_tensors
        )
    if release() >= (0, 14):
        # On CPU these compile an optional shared-memory all-reduce. gloo does as well.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    if "mics" in os.environ.get("CASE_SPEC", ""):
        # gloo cannot coalesce the gathers of MiCS, so do them one by one.
        def gather_each(self, outputs, inputs, group=None, async_op=False):
            for output, own in zip(outputs, inputs, strict=True):
                torch.distributed.all_gather_into_tensor(output, own, group=group)
            return types.SimpleNamespace(wait=lambda: None)

        importlib.import_module("deepspeed.comm.torch").TorchBackend.all_gather_coalesced = gather_each
        type(deepspeed.get_accelerator()).on_accelerator = lambda self, tensor: True
    if release() >= (0, 7):  # earlier ones insist on doing it themselves
        torch.distributed.init_process_group("gloo")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


def cpu_stands_in_for_cuda():
    """Send a CUDA-only release's tensors to the CPU, for a torch too old for the GPU at hand."""

    class Idle:
        def __init__(self, *args, **kwargs):
            pass

        def __getattr__(self, name):
            return lambda *args, **kwargs: True

    def to_cpu(device):
        on_gpu = type(device) is int or (isinstance(device, (str, torch.device)) and "cuda" in str(device))
        return "cpu" if on_gpu else device

    def redirected(function, positional=False):
        @functools.wraps(function)
        def call(*args, **kwargs):
            if positional and len(args) > 1:
                args = (args[0], to_cpu(args[1]), *args[2:])
            if "device" in kwargs:
                kwargs["device"] = to_cpu(kwargs["device"])
            return function(*args, **kwargs)

        return call

    for name in ("empty", "zeros", "ones", "tensor", "full", "zeros_like", "empty_like"):
        setattr(torch, name, redirected(getattr(torch, name)))
    torch.Tensor.to = redirected(torch.Tensor.to, positional=True)
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.Tensor.record_stream = lambda self, *a, **k: self
    real_type = torch.Tensor.type

    def type_name(self, *args, **kwargs):
        name = real_type(self, *args, **kwargs)
        is_checked = sys._getframe(1).f_globals["__name__"] == "deepspeed.runtime.engine" and isinstance(name, str)
        return name.replace("torch.", "torch.cuda.") if is_checked else name

    torch.Tensor.type = type_name
    torch.Tensor.is_cuda = property(lambda self: "deepspeed" in sys._getframe(1).f_globals["__name__"])
    if release() >= (0, 13):  # earlier ones assume CUDA
        os.environ["DS_ACCELERATOR"] = "cuda"
    cuda = torch.cuda
    cuda.is_available = lambda: sys._getframe(1).f_code.co_name in ("is_available", "__init__")  # not on import
    cuda.is_bf16_supported = lambda *args, **kwargs: True
    cuda.get_device_capability = lambda *args: (8, 0)
    cuda.device_count = lambda: 1
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = Idle
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.FloatTensor, cuda.ByteTensor = torch.FloatTensor, torch.ByteTensor
    for name in (
        "current_device",
        "set_device",
        "synchronize",
        "empty_cache",
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
        "max_memory_reserved",
        "memory_cached",
        "max_memory_cached",
        "reset_peak_memory_stats",
    ):
        setattr(cuda, name, lambda *args, **kwargs: 0)
    cuda.memory_stats = lambda *args: collections.defaultdict(int)
    cuda.nvtx.range = lambda *args: contextlib.nullcontext()
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *args: None
    if torch.__version__ < "2":
        _add_missing_gloo_collectives()


def _add_missing_gloo_collectives():
    """Build NCCL's flat all-gather and reduce-scatter from what torch 1.x's gloo has."""
    dist = torch.distributed

    def all_gather_base(output_tensor, input_tensor, group=None, async_op=False):
        pieces = list(output_tensor.detach().view(dist.get_world_size(group), -1))
        work = dist.all_gather(pieces, input_tensor.detach().flatten().clone(), group, async_op=True)
        work.wait()
        return work

    def reduce_scatter_base(output_tensor, input_tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        total = input_tensor.clone()
        work = dist.all_reduce(total, op, group, async_op=True)
        work.wait()
        output_tensor.copy_(total.view(dist.get_world_size(group), -1)[dist.get_rank(group)].view_as(output_tensor))
        return work

    def reduce_scatter(output, input_list, *args, **kwargs):
        return reduce_scatter_base(output, torch.stack(list(input_list)), *args, **kwargs)

    for owner in (dist, dist.distributed_c10d):
        owner._all_gather_base, owner._reduce_scatter_base = all_gather_base, reduce_scatter_base
        owner.reduce_scatter = reduce_scatter
