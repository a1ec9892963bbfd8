"""Installs the simulator into torch, and tells what the device has been asked to do."""

import contextlib
import functools
import threading
import types

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.simulator import recorder
from tests.simulator.build import load


def install(devices=8, *, nccl=True):
    """Make "sim" this process's accelerator, for good. It compiles the simulator if need be.

    Call it before a runtime is constructed. Without `nccl` no backend serves the device, as none
    serves a Mac's.
    """
    load().set_device_count(devices)
    _install_device()
    if nccl:
        _install_nccl()


def host_syncs():
    """How often the host has waited for the device, or would have if the device were busy."""
    return load().host_syncs()


def touched_devices():
    """The indices of the devices on which a GPU's process would hold a context."""
    return [index for index in range(64) if load().touched_devices() >> index & 1]


@contextlib.contextmanager
def busy_stream():
    """Keep the stream from running what the block queues. A host synchronisation never returns."""
    released = threading.Event()
    load().push(released.wait)
    load().set_held(True)
    try:
        yield
    finally:
        load().set_held(False)
        released.set()


def _set_device(device):
    torch.accelerator.set_device_index(device)
    torch.empty(0, device="sim")  # Choosing a GPU makes its context, since CUDA 12.


def _autocast(operator, *args, **kwargs):
    """What autocast does to a product on a GPU (aten/src/ATen/autocast_mode.h, `cached_cast`)."""
    dtype, floats = torch.get_autocast_dtype("sim"), (torch.float32, torch.float16, torch.bfloat16)
    cast = [each.to(dtype) if getattr(each, "dtype", None) in floats else each for each in args]
    with torch.autocast("sim", enabled=False):
        return operator(*cast, **kwargs)


@functools.cache
def _install_device():
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # Without it, torch 2.9 skips every synchronize.
        device_count=load().device_count,
        current_device=load().current_device,
        set_device=_set_device,
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: contextlib.nullcontext(),
        Stream=lambda *args, **kwargs: torch.Stream("sim"),
        Event=lambda *args, **kwargs: torch.Event("sim"),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random operators are the CPU's, and so is their generator.
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        library=torch.library.Library("aten", "IMPL"),
        fallbacks=torch.library.Library("_", "IMPL"),
    )
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend()
    for key in ("AutocastPrivateUse1", "AutogradPrivateUse1"):  # torch 2.13 has the second.
        if not torch._C._dispatch_has_backend_fallback(getattr(torch._C.DispatchKey, key)):
            module.fallbacks.fallback(torch.library.fallthrough_kernel, key)
    for name in ("linear", "matmul", "addmm", "mm", "bmm"):
        cast = functools.partial(_autocast, getattr(torch.ops.aten, name).default)
        module.library.impl(name, cast, "AutocastPrivateUse1")
    for key in ("Conjugate", "Negative"):
        module.library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    # `cpu_tensor.data = gpu_tensor` is allowed (c10/core/TensorImpl.h, in the method of this name).
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        module.library.impl(
            "_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key
        )


def _install_nccl():
    from tests.simulator.backend import ProcessGroupNCCL  # Its base class is compiled.

    c10d.ProcessGroupNCCL, c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    c10d.default_pg_nccl_timeout = dist.default_pg_timeout
    # gloo is registered for CUDA too, though it cannot move a simulated tensor.
    dist.Backend.backend_capability.update(nccl=["sim"], gloo=["cpu", "sim"])
    dist.Backend.default_device_backend_map["sim"] = "nccl"
    torch._C._distributed_c10d._dump_nccl_trace_json = recorder.dump_json
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: 2 << 32 | 30 << 16, bytes
