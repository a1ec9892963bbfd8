"""RANK and WORLD_SIZE, and the launchers that speak through them."""

from __future__ import annotations

from dataclasses import replace

from runtime_manager.launchers.base import Environment, Launch


def _identity(env: Environment, name: str) -> Launch:
    return Launch(
        name,
        rank=env.index("RANK"),
        world_size=env.count("WORLD_SIZE"),
        local_rank=env.index("LOCAL_RANK"),
        local_world_size=env.count("LOCAL_WORLD_SIZE"),
        plain=True,
    )


def _has_identity(env: Environment) -> bool:
    return "RANK" in env or "WORLD_SIZE" in env


def read_torchrun(env: Environment) -> Launch | None:
    if not (env.text("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT") and _has_identity(env)):
        return None
    run_id = env.text("TORCHELASTIC_RUN_ID") or "none"
    return replace(
        _identity(env, "torchrun"),
        node_rank=env.index("GROUP_RANK"),
        num_nodes=env.count("GROUP_WORLD_SIZE"),
        # No restart count: each agent keeps its own, so ranks may disagree on it.
        job="" if run_id == "none" else run_id,
        agent_store=env.text("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def read_launch(env: Environment) -> Launch | None:
    """Our own `launch`."""
    job = env.text("_RUNTIME_MANAGER_LAUNCH")
    return replace(_identity(env, "launch"), job=job) if job and _has_identity(env) else None


def read_deepspeed(env: Environment) -> Launch | None:
    if not ("CROSS_RANK" in env and "LOCAL_SIZE" in env and _has_identity(env)):
        return None
    return replace(
        _identity(env, "deepspeed"),
        local_world_size=env.count("LOCAL_SIZE"),
        node_rank=env.index("CROSS_RANK"),
        num_nodes=env.count("CROSS_SIZE"),
    )


def read_kubeflow(env: Environment) -> Launch | None:
    """A PyTorchJob's pod that runs Python itself. RANK counts pods, and WORLD_SIZE processes."""
    pods = env.count("PET_NNODES")
    if not (pods and "PET_NODE_RANK" in env and _has_identity(env)) or "LOCAL_RANK" in env:
        return None
    launch = _identity(env, "kubeflow")
    world = launch.world_size
    if world and (count := pods.peek()) and (world.peek() or 0) > count:
        doubt = (
            f"{world.origin} counts several processes a pod ({pods.origin}), which never start "
            "unless the pod's command is torchrun"
        )
        return replace(launch, doubt=doubt)
    return launch


def read_variables(env: Environment) -> Launch | None:
    """Variables set by hand, or by a launcher that we do not know."""
    if not (_has_identity(env) or env.text("LOCAL_RANK", "LOCAL_WORLD_SIZE")):
        return None
    return replace(
        _identity(env, "env" if _has_identity(env) else "none"),
        node_rank=env.index("GROUP_RANK", "NODE_RANK"),
        # Only a label, since a batch script may have exported one value to all hosts.
        node_label=env.text("GROUP_RANK", "NODE_RANK"),
    )
