"""`runtime-manager status`: asking a running job what it is doing. It does not import torch."""

from runtime_manager.cli.status.run import run_status

__all__ = ["run_status"]
