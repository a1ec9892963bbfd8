"""Every public name has a docstring that an editor can show, with an example that runs."""

import doctest
import inspect
import logging
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

import runtime_manager
from runtime_manager import DistributedRuntime, RuntimeConfig
from runtime_manager.config import ConfigFields

EXPORTS = {name: getattr(runtime_manager, name) for name in runtime_manager.__all__}
MEMBERS = {
    f"{owner}.{name}": member
    for owner, kind in EXPORTS.items()
    if isinstance(kind, type) and not issubclass(kind, BaseException | BaseModel)
    for name, member in inspect.getmembers(kind)
    if not name.startswith("_")
}
PUBLIC = (
    EXPORTS | MEMBERS | {"RuntimeConfig.model_validate_json": RuntimeConfig.model_validate_json}
)


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_whole(name):
    thing, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    assert "Example:\n    >>> " in text
    assert name not in MEMBERS or re.search("Collective|Not collective", text)
    if inspect.isroutine(thing):
        signature = inspect.signature(thing)
        described = re.findall(
            r"^    \*{0,2}(\w+): ", text.partition("Args:")[2].partition("\n\n")[0], re.M
        )
        assert described == [each for each in signature.parameters if each != "self"]
        assert ("Returns:" in text) == (signature.return_annotation != "None")


def test_the_configs_fields_are_described_and_can_be_completed():
    fields = list(RuntimeConfig.model_fields)
    assert list(ConfigFields.__annotations__) == fields
    assert all(field.description for field in RuntimeConfig.model_fields.values())


class WithoutGloo(doctest.OutputChecker):
    """Some versions of gloo print a line when they connect, which `launch` passes on."""

    # Ranks write it piece by piece, so their lines can be mixed.
    PIECES = r"\[Gloo\]|Rank|is connected to|peer ranks(\.| is :)|Expected number of connected"

    def check_output(self, want, got, optionflags):
        got = re.sub(rf"\[Gloo\]({self.PIECES}|[\d\s])*", "", got)
        return super().check_output(want, got, optionflags)


def run_examples(folder):
    """Each has a runtime as new, running as `manager`, and a directory of its own."""
    runner = doctest.DocTestRunner(WithoutGloo())
    for text, name in {thing.__doc__: name for name, thing in PUBLIC.items()}.items():
        (folder / name).mkdir(exist_ok=True)
        os.chdir(folder / name)
        manager = DistributedRuntime(device="cpu", timeout="2m").start()
        names = {"manager": manager, "torch": torch, "sys": sys, "logging": logging, "Path": Path}
        runner.run(doctest.DocTestParser().get_doctest(text, EXPORTS | names, name, None, None))
        DistributedRuntime.reset()
    return runner.failures, runner.tries


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, 2])
def test_the_examples_run(ranks, tmp_path, nproc):
    for outcome in ranks.run(run_examples, tmp_path, nproc=nproc, timeout=150, quick_exit=True):
        assert outcome.returned, outcome.traceback or outcome.stack
        failures, tries = outcome.value
        assert failures == 0 and tries > 100
