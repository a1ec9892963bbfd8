"""The `RUNTIME_MANAGER_<FIELD>` variables, which fill the fields that a config does not set."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from runtime_manager.config import RuntimeConfig, split_init_method
from runtime_manager.config.model import nearest_field
from runtime_manager.environ import clean
from runtime_manager.errors import ConfigError

PREFIX = "RUNTIME_MANAGER_"

# `cluster` reads these fields' variables itself, and they never enter a config: an existing process
# group must outrank them, and a config that held one rank's identity would not suit the others.
_RESOLVED = {"rank", "world_size", "local_rank", "local_world_size", "backend", "device"}


def find_variables(environ: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Map each field that has a variable set to that variable's name and its unparsed text."""
    found: dict[str, tuple[str, str]] = {}
    for name in environ:
        if not name.upper().startswith(PREFIX):
            continue
        field, text = name[len(PREFIX) :].strip().lower(), clean(environ[name])
        if not text:
            continue
        if field not in RuntimeConfig.model_fields:
            _warn_of_unknown(name, field)
        elif text.lower() in ("none", "null") and not RuntimeConfig.model_fields[field].default:
            continue  # Where the default is "nothing", a template's None means the same as unset.
        elif field in found and found[field][1] != text:
            other, other_text = found[field]
            raise ConfigError(f"{other}={other_text!r} and {name}={text!r} disagree. Unset one.")
        else:
            found[field] = name, text
    return found


@functools.cache
def _warn_of_unknown(name: str, field: str) -> None:
    """Warn once a process. It is no error, as the variable may be another program's."""
    nearest = str(nearest_field(field, cutoff=0))
    warnings.warn(
        f"{name} is not a setting, and is ignored. The nearest field is {nearest}: did you "
        f"mean {PREFIX}{nearest.upper()}? Rename it or unset it.",
        stacklevel=1,
    )


def parse_variable(field: str, name: str, text: str) -> Any:
    """Return the value of `field` that the variable `name` spells as `text`; None if unset."""
    try:
        return getattr(RuntimeConfig.model_validate({field: text}), field)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(
            f"{name}={text!r} is not a valid {field}: {reason[0].lower()}{reason[1:]}. "
            f"Correct {name} or unset it."
        ) from None


def effective_config(config: RuntimeConfig, environ: Mapping[str, str]) -> RuntimeConfig:
    """Return `config` with the fields that it does not set taken from their variables."""
    settled = _RESOLVED | {f for f in config.model_fields_set if getattr(config, f) is not None}
    # The endpoint has two spellings, and an explicit one outranks both in the environment.
    if split_init_method(config)[0] != "env://":
        settled |= {"master_addr", "master_port"}
    if config.master_addr is not None or config.master_port is not None:
        settled |= {"init_method"}
    update = {
        field: parse_variable(field, name, text)
        for field, (name, text) in find_variables(environ).items()
        if field not in settled
    }
    return config.model_copy(update=update) if update else config
