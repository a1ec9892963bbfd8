"""Read and set the training mode of each submodule, and which parameters train."""

from __future__ import annotations

from collections.abc import Mapping

from torch import nn

from runtime_manager.state.inventory import put_back, registered


def training_modes(module: nn.Module) -> dict[str, bool]:
    """Map each submodule's path to its mode. A frozen TorchScript module has none."""
    return {path: m.training for path, m in module.named_modules() if hasattr(m, "training")}


def set_training_modes(module: nn.Module, modes: Mapping[str, bool]) -> None:
    """Call `train` where the mode differs, parents first.

    The flag alone would not do: a LoRA layer's `train` notes whether its weights are merged.
    """
    if training_modes(module) == modes:
        return
    entries = registered(module)
    for path, submodule in module.named_modules():
        if path in modes and getattr(submodule, "training", modes[path]) != modes[path]:
            submodule.train(modes[path])
            submodule.training = modes[path]  # A frozen backbone's `train` may do nothing.
    put_back(module, entries)


def trainable(module: nn.Module) -> dict[str, bool]:
    """Map each parameter's name to its `requires_grad`."""
    return {name: p.requires_grad for name, p in module.named_parameters(remove_duplicate=False)}


def set_trainable(module: nn.Module, flags: Mapping[str, bool]) -> None:
    for name, parameter in module.named_parameters() if flags else ():
        if parameter.requires_grad != flags[name]:
            parameter.requires_grad_(flags[name])
