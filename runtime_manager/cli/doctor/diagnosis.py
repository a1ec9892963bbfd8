"""Turn findings, or the error that prevented them, into faults and advice."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from runtime_manager.config.variables import PREFIX
from runtime_manager.errors import (
    ConfigError,
    DistributedRuntimeError,
    StartupError,
    group_ranks,
    name_ranks,
)

Rank = dict[str, Any]

# Fields that rightly differ from rank to rank, or from host to host.
_OWN_FIELDS = {"rank", "local_rank", "local_world_size", "device", "master_addr", "init_method"}
_TRACEBACK = re.compile(r"^( *)Traceback \(most recent call last\):\n(?:\1 .*\n)*", re.MULTILINE)


def diagnose(findings: dict[str, Any]) -> dict[str, Any]:
    faults = list(_faults(findings["ranks"]))
    return {"ok": not faults, "faults": faults, "advice": list(_advice(findings)), **findings}


def explain(error: BaseException, host: dict[str, Any]) -> dict[str, Any]:
    """Return the report of a run that failed, as `host` saw it."""
    if isinstance(error.__cause__, DistributedRuntimeError):
        error = error.__cause__  # A local rank's own error.
    if isinstance(error, ConfigError):
        advice = ["Correct the setting named above, or unset it, and run the doctor again."]
    elif isinstance(error, StartupError):
        advice = [
            "Check that every rank was started, with the same world size, address and port.",
            "Check that each host reaches the main rank's address, and no firewall shuts the port. "
            "With several network interfaces, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.",
            "If the ranks are only slow to start, raise RUNTIME_MANAGER_START_TIMEOUT.",
        ]
    else:
        advice = ["Read the output of the rank named above. For NCCL, set NCCL_DEBUG=INFO."]
    message = _TRACEBACK.sub("", f"{error}\n").strip()
    return {
        "ok": False,
        "faults": [f"{type(error).__name__}: {message}"],
        "advice": advice,
        "ranks_at_fault": list(error.ranks) if isinstance(error, DistributedRuntimeError) else [],
        "ranks": [],
        "this_process": host,
    }


def _faults(ranks: list[Rank]) -> Iterator[str]:
    for key, name in (("torch", "torch"), ("runtime_manager", "runtime-manager")):
        if split := _disagreement([rank[key] for rank in ranks]):
            yield f"The {name} version differs: {split}. Use one environment on all hosts."
    configs = [rank["config"] for rank in ranks]
    for field in sorted({field for config in configs for field in config} - _OWN_FIELDS):
        if split := _disagreement([config.get(field) for config in configs]):
            fix = f"Give all ranks the same {PREFIX}{field.upper()}."
            yield f"The config differs in {field}: {split}. {fix}"
    for test in ranks[0]["self_test"]:
        if wrong := [rank["rank"] for rank in ranks if not rank["self_test"].get(test)]:
            yield f"{test} gave a wrong result on {name_ranks(wrong)}. Do not train; report this."
    for rank in ranks:
        if rank["probe_error"]:
            yield f"Rank {rank['rank']} cannot compute on {rank['device']}: {rank['probe_error']}"


def _advice(findings: dict[str, Any]) -> Iterator[str]:
    ranks: list[Rank] = findings["ranks"]

    def those(test: Callable[[Rank], object]) -> str:
        found = [rank["rank"] for rank in ranks if test(rank)]
        return name_ranks(found) if found else ""

    if len(ranks) == 1:
        yield (
            "With one rank, nothing travelled. To test that, add --nproc 2, or start the doctor "
            "as you start your job: with torchrun, srun or mpirun."
        )
    if split := _disagreement([rank["python"] for rank in ranks]):
        yield f"The Python version differs: {split}. Pickled objects may not travel."
    if split := _disagreement([rank["device_name"] or "CPU" for rank in ranks]):
        yield f"The devices differ: {split}. The slowest sets the pace."
    if who := those(lambda rank: not rank.get("native_kernel")):
        yield (
            f"The native kernel is not built on {who}, so all ranks move CPU data by gloo, which "
            "is slower. On Linux, install a C compiler and Python's headers, and reinstall "
            "runtime-manager with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    if who := those(lambda rank: rank["reduced_precision"]):
        yield f'float32 products lose precision (TF32) on {who}. precision="fp32" prevents that.'
    if who := those(lambda rank: rank["cuda"] and rank["device"] == "cpu"):
        yield (
            f"torch has CUDA, but the CPU is used on {who}. If a GPU was meant, check the driver, "
            "CUDA_VISIBLE_DEVICES and what the job asked the scheduler for."
        )
    if findings["num_nodes"] > 1 and (
        who := those(lambda rank: rank["variables"].get("NCCL_IB_DISABLE") == "1")
    ):
        yield f"NCCL_IB_DISABLE=1 on {who} keeps NCCL off InfiniBand between the hosts."
    if who := those(lambda rank: rank["variables"].get("NCCL_P2P_DISABLE") == "1"):
        yield f"NCCL_P2P_DISABLE=1 on {who} slows transfers between GPUs. Unset it if you can."
    nodes = group_ranks((rank["rank"], rank["node_rank"]) for rank in ranks)

    def is_fenced_in(rank: Rank) -> bool:
        return "nccl" in rank["backend"] and 0 < rank["visible_devices"] < len(
            nodes[rank["node_rank"]]
        )

    if findings["launcher"] == "slurm" and (who := those(is_fenced_in)):
        yield (
            f"Slurm hides the host's other GPUs from {who}, as --gpus-per-task and --gpu-bind do. "
            "That can cut NCCL's direct path between GPUs: ask for them with --gpus-per-node."
        )
    for _, members in sorted(nodes.items()):
        local = [ranks[member] for member in members]
        threads = sum(rank["threads"] for rank in local)
        cores = len({core for rank in local for core in rank["cores"]})
        if threads > cores:
            yield (
                f"{local[0]['host']} runs {threads} compute threads on {cores} cores. "
                "Use fewer ranks, a lower OMP_NUM_THREADS, or more cores."
            )


def _disagreement(values: list[Any]) -> str:
    """Return "2.9 on ranks 0-2; 2.8 on rank 3", or nothing if all agree."""
    holders = group_ranks(enumerate("unset" if value is None else str(value) for value in values))
    if len(holders) == 1:
        return ""
    return "; ".join(f"{value} on {name_ranks(group)}" for value, group in holders.items())
