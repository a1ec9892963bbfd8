"""Finding the mistakes that raise nothing: drifting replicas, NaNs and slow ranks."""

from runtime_manager.diagnostics.finite import check_finite
from runtime_manager.diagnostics.replicas import check_replicas
from runtime_manager.diagnostics.stragglers import StragglerReport, straggler_report

__all__ = ["StragglerReport", "check_finite", "check_replicas", "straggler_report"]
