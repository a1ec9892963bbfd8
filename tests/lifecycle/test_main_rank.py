"""Work and output that belong to the main rank."""

import contextlib
import io
import logging
import time

import pytest

from runtime_manager import MismatchError, PeerError

pytestmark = pytest.mark.distributed(world_size=[1, 3])


def test_print_and_main_only(manager):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        manager.print("a", 1, sep="-")
    assert output.getvalue() == ("a-1\n" if manager.is_main else "")
    double = manager.main_only(lambda x: 2 * x)
    assert double(2) == (4 if manager.is_main else None)


def test_quiet_workers_and_the_log_filter(manager):
    handler = logging.StreamHandler(io.StringIO())
    handler.addFilter(manager.log_filter)
    handler.setFormatter(logging.Formatter("%(rank)s %(message)s"))
    logger = logging.getLogger("training")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with manager.quiet_workers():
        logger.info("inside")
        logger.warning("warning")
    logger.info("after")
    heard = ["inside"] * manager.is_main + ["warning", "after"]
    assert handler.stream.getvalue().splitlines() == [f"{manager.rank} {text}" for text in heard]


def test_the_main_rank_goes_first_and_a_nested_use_just_runs(manager, tmp_path):
    for local in (False, True):
        path = tmp_path / str(local)
        with manager.main_first(local), manager.main_first():
            if manager.is_main:
                time.sleep(0.1)
                path.write_text("data")
            assert manager.run_on_main(path.read_text) == "data"
    calls = []
    assert manager.run_on_main(lambda a, *, fn: calls.append(a) or [a, fn], 1, fn=2) == [1, 2]
    assert calls == [1] * manager.is_main


def test_an_exception_on_the_main_rank_reaches_the_others_and_the_run_goes_on(manager):
    with pytest.raises(ValueError if manager.is_main else PeerError, match="invalid literal"):
        manager.run_on_main(int, "x")
    assert manager.all_reduce(1) == manager.world_size


def test_a_collective_that_needs_a_waiting_rank_is_refused(manager):
    alone = manager.new_group([0])
    refused = pytest.raises(MismatchError, match="Move it out")
    with manager.main_first():
        with refused if manager.is_distributed else contextlib.nullcontext():
            manager.barrier()
        assert alone is None or alone.all_reduce(1) == 1
    assert manager.all_reduce(1) == manager.world_size
