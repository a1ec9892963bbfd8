"""The `runtime-manager` command. Parsing it does not import torch."""

from runtime_manager.cli.command import main

__all__ = ["main"]
