"""`RuntimeConfig`, which declares and describes the settings, and their types as keywords."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict

import pydantic
import torch
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator
from typing_extensions import Self

from runtime_manager.config import spellings
from runtime_manager.config.durations import to_duration

_LowerCase = BeforeValidator(spellings.lower_case)
_Whole = BeforeValidator(spellings.whole_number)
_Unset = BeforeValidator(spellings.minus_one_is_unset)
_Index = Annotated[Annotated[int, Field(ge=0), _Whole] | None, _Unset]
_Count = Annotated[Annotated[int, Field(ge=1), _Whole] | None, _Unset]
_Port = Annotated[Annotated[int, Field(ge=1, le=65535), _Whole] | None, _Unset]
_Duration = Annotated[
    timedelta,
    BeforeValidator(to_duration),
    PlainSerializer(timedelta.total_seconds, return_type=float, when_used="json"),
]


class ConfigFields(TypedDict, total=False):
    """The fields of `RuntimeConfig` as keywords, so that an editor can complete and check them.

    A type checker cannot derive these from the model: a keyword takes more types, such as "30m",
    than the field holds. A test checks that both have the same names.
    """

    rank: int | None
    world_size: int | None
    local_rank: int | None
    local_world_size: int | None
    backend: str | None
    device: torch.device | str | int | None
    master_addr: str | None
    master_port: int | str | None
    init_method: str | None
    timeout: float | timedelta | str
    start_timeout: float | timedelta | str
    heartbeat_timeout: float | timedelta | str
    precision: Literal["fp32", "tf32"] | None
    mixed_precision: Literal["bf16"] | None
    seed: int | None
    seed_per_rank: bool | None
    deterministic: bool
    stop_signals: Iterable[str | int] | str
    check_collectives: bool
    watchdog: bool
    shared_memory: bool
    env_defaults: bool


class RuntimeConfig(pydantic.BaseModel):
    """The runtime's settings: a frozen pydantic model that round-trips through JSON.

    It holds what was asked for, and never the resolved identity. `None` means "find out", so one
    saved config serves every rank. For a field that is not set, the runtime reads
    `RUNTIME_MANAGER_<FIELD>`. A duration is seconds, a `timedelta`, "90s", "30m" or "01:30:00".
    Names, such as a backend's or a signal's, are read in any letter case. Each field has a
    docstring, which is also its description in the JSON schema.

    Raises:
        pydantic.ValidationError: A field is unknown, or has a bad value.

    Example:
        >>> RuntimeConfig(timeout="30m").timeout.total_seconds()
        1800.0
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True
    )

    rank: _Index = None
    """This process's number in the job. Like a size or a port, -1 counts as not set."""
    world_size: _Count = None
    """The number of processes in the job."""
    local_rank: _Index = None
    """This process's number on its host."""
    local_world_size: _Count = None
    """The number of processes on this host."""
    backend: Annotated[str, AfterValidator(spellings.backend)] | None = None
    """Any that torch knows, or one for each type of device, as in "cpu:gloo,cuda:nccl"."""
    device: Annotated[str | None, BeforeValidator(spellings.device)] = None
    """Where this rank computes. "cuda" without an index means its own GPU. By default it is this
    rank's accelerator, or else the CPU."""
    master_addr: Annotated[str, AfterValidator(spellings.address)] | None = None
    """The host where the ranks meet."""
    master_port: _Port = None
    """The port where the ranks meet."""
    init_method: Annotated[str, AfterValidator(spellings.init_method)] | None = None
    """Where the ranks meet, as tcp://HOST:PORT, file:///PATH or env://."""
    timeout: _Duration = timedelta(minutes=10)
    """The longest wait in a collective, DDP's and FSDP's included."""
    start_timeout: _Duration = timedelta(minutes=5)
    """The longest wait for all ranks to join."""
    heartbeat_timeout: _Duration = timedelta(minutes=5)
    """The silence after which a rank counts as frozen. A rank that computes is never silent,
    even in a long call that holds the GIL."""
    precision: Annotated[Literal["fp32", "tf32"] | None, _LowerCase] = None
    """"fp32" pins full precision for the run, and "tf32" allows TF32."""
    mixed_precision: Annotated[Literal["bf16"] | None, _LowerCase] = None
    """With "bf16", models from `wrap_ddp` and `wrap_fsdp` compute in bfloat16. Their weights,
    gradients and buffers keep their dtypes, and their outputs come back in float32."""
    seed: Annotated[int, Field(ge=0, lt=2**32), _Whole] | None = None
    """A number from 0 to 2**32 - 1, which seeds Python, NumPy and torch at start."""
    seed_per_rank: bool | None = None
    """By default the ranks share their random streams, but each batch has its own. With `True` each
    rank has its own from the start. With `False` the ranks draw alike even while they train."""
    deterministic: bool = False
    """Whether to use torch's deterministic algorithms, and no `cudnn.benchmark`."""
    stop_signals: Annotated[tuple[str, ...], BeforeValidator(spellings.signal_names)] = ()
    """The signals that `should_stop` reports, such as "SIGTERM". If SIGINT is one, a second SIGINT
    raises `KeyboardInterrupt`."""
    check_collectives: bool = True
    """Whether to check that all ranks make the same call, and to check the training step of
    wrapped models."""
    watchdog: bool = True
    """Whether to send heartbeats, and name the rank that failed. Without it, only `timeout` ends a
    wait, shutdown waits for no one, no wait of torch's is patched, and no thread is looked at."""
    shared_memory: bool = True
    """Whether to move CPU data within a host through shared memory."""
    env_defaults: bool = True
    """Whether to set useful variables at start, where they are unset."""

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        """Read a config from JSON, with any byte order mark or encoding that `json.loads` reads.

        Args:
            json_data: The text or bytes of a file.
            **options: For pydantic's method of this name.

        Returns:
            The config.

        Raises:
            pydantic.ValidationError: The text is not JSON, or a field is unknown or bad.

        Example:
            >>> RuntimeConfig.model_validate_json('{"seed": 7}').seed
            7
        """
        if isinstance(json_data, bytes | bytearray):
            json_data = json_data.decode(json.detect_encoding(json_data), "replace")
        if isinstance(json_data, str):
            json_data = json_data.removeprefix("\ufeff")
        return super().model_validate_json(json_data, **options)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A config that was pickled before a field was added gets that field's default."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__({**state, "__dict__": defaults | state["__dict__"]})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: object) -> object:
        problems = []
        for name in data if isinstance(data, Mapping) else ():
            if name not in cls.model_fields:
                nearest = nearest_field(str(name))
                fields = ", ".join(cls.model_fields)
                advice = f"did you mean {nearest!r}?" if nearest else f"the fields are {fields}."
                problems.append(f"unknown field {name!r}; {advice}")
        if problems:
            raise ValueError(" ".join(problems))
        return data

    @model_validator(mode="after")
    def _check_identity(self) -> Self:
        values = {name: value for name, value in self if value is not None}
        if problem := misfit(values, {name: f"{name}={value}" for name, value in values.items()}):
            raise ValueError(problem)
        return self


def misfit(values: Mapping[str, Any], origins: Mapping[str, str]) -> str | None:
    """Say which two numbers of a rank's identity contradict each other, if any do."""
    for low, high, may_equal in [
        ("rank", "world_size", False),
        ("local_rank", "local_world_size", False),
        ("local_rank", "world_size", False),
        ("local_world_size", "world_size", True),
        ("node_rank", "num_nodes", False),
        ("num_nodes", "world_size", True),
    ]:
        if low in values and high in values and values[low] >= values[high] + may_equal:
            rule = "cannot exceed" if may_equal else "counts from 0 and must be below"
            return f"{origins[low]} does not fit {origins[high]}: {low} {rule} {high}"
    return None


def nearest_field(name: str, cutoff: float = 0.6) -> str | None:
    fields = list(RuntimeConfig.model_fields)
    return next(iter(difflib.get_close_matches(name.lower(), fields, 1, cutoff)), None)


def split_init_method(config: RuntimeConfig) -> tuple[str, dict[str, int]]:
    """The URL where the ranks meet, without its query, and the identity that the query gives."""
    url = config.init_method or "env://"
    return url.partition("?")[0], spellings.query_identity(url)


def merge(config: object, fields: Mapping[str, Any]) -> RuntimeConfig:
    """Return `config` with `fields` over it. What neither sets is left for variables to fill."""
    if isinstance(config, RuntimeConfig):
        if not fields:
            return config
        config = {name: getattr(config, name) for name in config.model_fields_set}
    if not isinstance(config, Mapping | None):
        raise TypeError(
            f"config must be a RuntimeConfig or a mapping, not a {type(config).__name__}. "
            "Read a JSON file with RuntimeConfig.model_validate_json."
        )
    return RuntimeConfig.model_validate({**(config or {}), **fields})
