"""A simulated accelerator, which runs the GPU code paths on a CPU in real multi-process jobs.

`install()` gives torch the device "sim" and, under NCCL's name, a backend for it, so that torch's
own NCCL branches run unchanged. Device memory starts as NaN and cannot be read by the host. Work
is queued on a stream. A missing peer makes that stream wait until the communicator is aborted,
and calls that differ between ranks end the process, where NCCL would hang or corrupt memory.

    native/         the device, its stream and operators, and the c10d interface
    backend.py      ProcessGroupNCCL: when communicators connect, and how they end
    collectives.py  what each call accepts, and what it sends to whom
    communicator.py one NCCL communicator and its kernels
    link.py         the sockets between ranks
    recorder.py     the flight recorder

It is not a GPU. It has one stream, so it shows no race between streams. It lacks torch's watchdog
for NCCL, batched send and recv, CUDA graphs, TF32, most of autocast, convolutions, recurrent
layers, sparse tensors and all of `torch.cuda`.

Sources are cited as files of pytorch/pytorch (c10d's are in torch/csrc/distributed/c10d) and of
NVIDIA/nccl.
"""

from tests.simulator.device import busy_stream, host_syncs, install, touched_devices
from tests.simulator.recorder import Call, Connection, calls, connections

__all__ = [
    "Call",
    "Connection",
    "busy_stream",
    "calls",
    "connections",
    "host_syncs",
    "install",
    "touched_devices",
]
