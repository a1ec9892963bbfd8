"""The `doctor` command: `examine` measures, `diagnosis` judges, and `report` lays it out."""

from runtime_manager.cli.doctor.run import run_doctor

__all__ = ["run_doctor"]
