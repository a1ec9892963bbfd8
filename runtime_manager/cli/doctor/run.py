"""Run the examination, and print one report however it ends."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runtime_manager.cli.doctor import diagnosis, examine
from runtime_manager.cli.doctor.report import render
from runtime_manager.cli.ranks import run_on_ranks
from runtime_manager.runtime import DistributedRuntime

# Someone is watching the terminal, so give up sooner than a training run would.
_CONFIG = {"start_timeout": 60, "timeout": 60}


def run_doctor(nproc: int | None, *, as_json: bool) -> int:
    variables = examine.variables()  # Before start adds its own.
    is_main = True  # A rank that cannot tell which it is speaks too.
    with suppress(Exception):
        is_main = DistributedRuntime().is_main
    with _stdout_to_stderr():
        try:
            findings = run_on_ranks(examine.examine, variables, nproc=nproc, defaults=_CONFIG)
            report = diagnosis.diagnose(findings)
        except Exception as error:
            report = diagnosis.explain(error, examine.this_host(variables))
            if not is_main:  # The main rank may be the one that is missing.
                sys.stderr.write(render(report))
    if is_main:
        sys.stdout.write(json.dumps(report, indent=2) + "\n" if as_json else render(report))
        sys.stdout.flush()
    return 0 if report["ok"] else 1


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the report: gloo and NCCL write to it from C."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
