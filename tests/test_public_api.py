"""Pins the public names and signatures. Names and optional keywords may be added, and no more."""

import inspect
import pickle
from pathlib import Path

import pytest

import runtime_manager
from runtime_manager import (
    DistributedLoader,
    DistributedRuntime,
    DistributedRuntimeError,
    Group,
    RuntimeConfig,
)

DATA = Path(__file__).parent / "data"
ERRORS = [name for name in runtime_manager.__all__ if name.endswith("Error")]


def parameters(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def public_api():
    for name in runtime_manager.__all__:
        value = getattr(runtime_manager, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        else:
            yield name
    yield f"launch{parameters(runtime_manager.launch)}"
    yield f"DistributedRuntime{parameters(DistributedRuntime.__init__)}"
    for owner in (DistributedRuntime, Group, DistributedLoader, runtime_manager.StragglerReport):
        for name, member in inspect.getmembers(owner):
            if not name.startswith("_"):
                yield f"{owner.__name__}.{name}{parameters(member) if callable(member) else ''}"
    for name, field in RuntimeConfig.model_fields.items():
        yield f"RuntimeConfig.{name} = {field.default!r}"


def test_names_and_signatures():
    assert list(public_api()) == (DATA / "public_api.txt").read_text().splitlines()


def test_a_saved_config_opens_whole():
    saved = (DATA / "config.json").read_text()
    config = RuntimeConfig.model_validate_json(saved)
    dumped = config.model_dump_json(indent=2, exclude_unset=True)
    assert dumped == saved.strip()


@pytest.mark.parametrize("name", ERRORS)
def test_errors_pickle_with_their_ranks(name):
    error = pickle.loads(pickle.dumps(getattr(runtime_manager, name)("text", [2, 1])))
    assert isinstance(error, DistributedRuntimeError)
    assert (type(error).__name__, str(error), error.ranks) == (name, "text", (1, 2))
