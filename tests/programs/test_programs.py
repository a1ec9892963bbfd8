"""A seeded minute of generated programs, and the verdict that they get."""

import numpy as np
import pytest

from tests.devices import on_every_device
from tests.programs.actions import Backward, Export, Step
from tests.programs.jobs import Report, verdict
from tests.programs.model import Model
from tests.programs.search import search
from tests.programs.training import Job, Program, Training


@pytest.mark.slow
@on_every_device
def test_programs_give_one_process_s_weights_or_an_error(ranks, runtime, device):
    outcomes = search(
        ranks, [Job(device.type, 2), Job(device.type, 3, mixed_precision="bf16")], 70, 0
    )
    assert outcomes["healthy"] > 20 and outcomes["error"] > 2


def test_the_verdict_accepts_only_the_answer_or_a_fault_s_error_on_all_ranks():
    (
        answer := Training(Program(Job(), Model(), "ddp", actions=(Backward(), Step(), Export())))
    ).run()
    right, error = Report(0, answer.seen, {}, []), Report(1, {}, {}, [], "an error", True)
    wrong = right._replace(
        seen={name: value + np.float64(1e-5) for name, value in answer.seen.items()}
    )
    assert verdict(answer, [right, right]) == "healthy"
    for reports in ([right, wrong], [error, error], [right._replace(warnings=["a warning"])] * 2):
        with pytest.raises(AssertionError):
            verdict(answer, reports)
    answer.may_fail("a fault")
    assert verdict(answer, [error, error]) == "error"
    for reports in ([right, wrong], [right, error], [error, error._replace(is_ours=False)]):
        with pytest.raises(AssertionError):
            verdict(answer, reports)
