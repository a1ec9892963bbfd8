"""`RuntimeConfig`: the settings, and the spellings that each of them accepts."""

from __future__ import annotations

import difflib
import ipaddress
import json
import numbers
import re
import signal
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from runtime_manager.durations import to_duration


def _whole_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {value}")
    return int(value) if isinstance(value, numbers.Integral) else value


def _minus_one_is_unset(value: object) -> object:
    """As in torch's `init_process_group`, and in the defaults of most scripts' options."""
    return None if str(value).strip() == "-1" else value


def _signal_name(value: object) -> str:
    text = str(_whole_number(value)).strip().upper()
    try:
        if text.isdecimal():
            found = signal.Signals(int(text))
        else:
            found = signal.Signals["SIG" + text.removeprefix("SIG")]
    except (KeyError, ValueError):
        raise ValueError(f"{value!r} is not a signal; use names like SIGTERM or SIGUSR1") from None
    if found.name in ("SIGKILL", "SIGSTOP"):
        raise ValueError(f"{found.name} cannot be caught; use SIGTERM or SIGUSR1")
    return found.name


_Whole = BeforeValidator(_whole_number)
_Unset = BeforeValidator(_minus_one_is_unset)
_Index = Annotated[Annotated[int, Field(ge=0), _Whole] | None, _Unset]
_Count = Annotated[Annotated[int, Field(ge=1), _Whole] | None, _Unset]
_Port = Annotated[Annotated[int, Field(ge=1, le=65535), _Whole] | None, _Unset]
_Duration = Annotated[
    timedelta,
    BeforeValidator(to_duration),
    PlainSerializer(timedelta.total_seconds, return_type=float, when_used="json"),
]


class ConfigFields(TypedDict, total=False):
    """The fields of `RuntimeConfig` as keywords, so that an editor can complete and check them."""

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
    seed: int | None
    seed_per_rank: bool
    deterministic: bool
    stop_signals: Iterable[str | int] | str
    check_collectives: bool
    watchdog: bool
    shared_memory: bool
    env_defaults: bool


class RuntimeConfig(BaseModel):
    """The runtime's settings: a frozen pydantic model that round-trips through JSON.

    It holds what was asked for, and never the resolved identity. `None` means "find out", so one
    saved config serves every rank. For a field that is not set, the runtime reads
    `RUNTIME_MANAGER_<FIELD>`. A duration is seconds, a `timedelta`, "90s", "30m" or "01:30:00".
    Names, such as a backend's or a signal's, are read in any letter case.

    Args:
        rank: This process's number in the job. Like a size or a port, -1 counts as not set.
        world_size: The number of processes in the job.
        local_rank: This process's number on its host.
        local_world_size: The number of processes on this host.
        backend: Any that torch knows, or one for each type of device, as in "cpu:gloo,cuda:nccl".
        device: Where this rank computes. "cuda" without an index means its own GPU. By default it
            is this rank's accelerator, or else the CPU.
        master_addr: The host where the ranks meet.
        master_port: The port where the ranks meet.
        init_method: Where the ranks meet, as tcp://HOST:PORT, file:///PATH or env://.
        timeout: The longest wait in a collective, DDP's and FSDP's included.
        start_timeout: The longest wait for all ranks to join.
        heartbeat_timeout: The silence after which a rank counts as frozen. A long native call that
            holds the GIL is silent too.
        precision: "fp32" pins full precision for the run, and "tf32" allows TF32.
        seed: A number from 0 to 2**32 - 1, which seeds Python, NumPy and torch at start.
        seed_per_rank: Whether each rank gets a random stream of its own.
        deterministic: Whether to use torch's deterministic algorithms, and no `cudnn.benchmark`.
        stop_signals: The signals that `should_stop` reports, such as "SIGTERM". If SIGINT is one, a
            second SIGINT raises `KeyboardInterrupt`.
        check_collectives: Whether to check that all ranks make the same call.
        watchdog: Whether to send heartbeats, and name the rank that failed. Without it, only
            `timeout` ends a wait, and shutdown waits for no one.
        shared_memory: Whether to move CPU data within a host through shared memory.
        env_defaults: Whether to set useful variables at start, where they are unset.

    Raises:
        pydantic.ValidationError: A field is unknown, or has a bad value.

    Example:
        >>> RuntimeConfig(timeout="30m").timeout.total_seconds()
        1800.0
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    rank: _Index = Field(None, description="This process's number in the job.")
    world_size: _Count = Field(None, description="The number of processes in the job.")
    local_rank: _Index = Field(None, description="This process's number on its host.")
    local_world_size: _Count = Field(None, description="The processes on this host.")
    backend: str | None = Field(
        None, description='A torch backend, or one a device type, as in "cpu:gloo,cuda:nccl".'
    )
    device: str | None = Field(
        None, description='Where this rank computes. "cuda" without an index means its own GPU.'
    )
    master_addr: str | None = Field(None, description="The host where the ranks meet.")
    master_port: _Port = Field(None, description="The port where the ranks meet.")
    init_method: str | None = Field(
        None, description="Where the ranks meet, as tcp://HOST:PORT, file:///PATH or env://."
    )
    timeout: _Duration = Field(timedelta(minutes=10), description="Longest wait in a collective.")
    start_timeout: _Duration = Field(
        timedelta(minutes=5), description="Longest wait for all ranks to join."
    )
    heartbeat_timeout: _Duration = Field(
        timedelta(minutes=5), description="Silence after which a rank counts as frozen."
    )
    precision: Literal["fp32", "tf32"] | None = Field(
        None, description='"fp32" pins full precision, "tf32" allows TF32, None touches nothing.'
    )
    seed: Annotated[int, Field(ge=0, lt=2**32), _Whole] | None = Field(
        None, description="Seeds Python, NumPy and torch at start."
    )
    seed_per_rank: bool = Field(False, description="Give each rank its own random stream.")
    deterministic: bool = Field(False, description="Use torch's deterministic algorithms.")
    stop_signals: tuple[str, ...] = Field((), description="Signals that `should_stop` reports.")
    check_collectives: bool = Field(True, description="Check that all ranks make the same call.")
    watchdog: bool = Field(True, description="Send heartbeats, and name the rank that failed.")
    shared_memory: bool = Field(True, description="Move CPU data within a host by shared memory.")
    env_defaults: bool = Field(True, description="Set useful variables at start, where unset.")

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
        for index, count in [
            ("rank", "world_size"),
            ("local_rank", "local_world_size"),
            ("local_rank", "world_size"),
        ]:
            low, high = getattr(self, index), getattr(self, count)
            if low is not None and high is not None and low >= high:
                raise ValueError(f"{index}={low} must be below {count}={high}: ranks count from 0")
        local, world = self.local_world_size, self.world_size
        if local is not None and world is not None and local > world:
            raise ValueError(f"local_world_size={local} cannot exceed world_size={world}")
        return self

    @field_validator("backend")
    @classmethod
    def _check_backend(cls, value: str | None) -> str | None:
        if value is None:
            return None
        known = [name for name in dist.Backend.backend_list if name != "undefined"]
        text = re.sub(r"\s*([:,])\s*", r"\1", value.strip().lower())
        names = [text]
        if ":" in text or "," in text:
            pairs = [part.split(":") for part in text.split(",")]
            if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) != len(pairs):
                raise ValueError('expected one backend a device type, as in "cpu:gloo,cuda:nccl"')
            for device_type, _ in pairs:
                _device_name(device_type)
            names = [name for _, name in pairs]
        for name in names:
            if name not in known:
                raise ValueError(f"torch has no backend {name!r}; it knows {', '.join(known)}")
        return text

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, value: object) -> str | None:
        if value is None:
            return None
        text = str(_whole_number(value)).strip().lower()
        if text.isdecimal():
            # Without `check_available` this only asks how torch was built.
            accelerator = torch.accelerator.current_accelerator()
            text = f"{accelerator.type if accelerator else 'cuda'}:{text}"
        return _device_name(text)

    @field_validator("master_addr")
    @classmethod
    def _check_address(cls, value: str | None) -> str | None:
        host = value and value.strip()
        if host is None or re.fullmatch(r"[\w.-]+", host):
            return host
        try:
            return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
        except ValueError:
            raise ValueError(
                "expected one host name or IP address, with no scheme or port"
            ) from None

    @field_validator("init_method")
    @classmethod
    def _check_init_method(cls, value: str | None) -> str | None:
        if value is None:
            return None
        scheme, separator, rest = value.strip().partition("://")
        scheme = scheme.lower()
        text = scheme + separator + rest
        _query_identity(text)
        rest = rest.partition("?")[0]
        if scheme == "tcp":
            url = urlsplit(text)
            valid = bool(url.hostname and url.port and url.path in ("", "/"))
        else:
            is_path = rest.startswith("/") and not rest.endswith("/")
            valid = (scheme + separator + rest == "env://") or (scheme == "file" and is_path)
        if not valid:
            raise ValueError("expected tcp://HOST:PORT, file:///ABSOLUTE/PATH or env://")
        return text

    @field_validator("precision", mode="before")
    @classmethod
    def _check_precision(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("stop_signals", mode="before")
    @classmethod
    def _check_signals(cls, value: object) -> tuple[str, ...]:
        if isinstance(value, str):
            value = re.findall(r"""[^\s,;\[\]()"']+""", value)
        elif not isinstance(value, Iterable):
            value = [] if value is None else [value]
        names = [_signal_name(item) for item in value]
        # A set's order differs between processes, and ranks compare their configs.
        return tuple(dict.fromkeys(sorted(names) if isinstance(value, set | frozenset) else names))


def nearest_field(name: str, cutoff: float = 0.6) -> str | None:
    fields = list(RuntimeConfig.model_fields)
    return next(iter(difflib.get_close_matches(name.lower(), fields, 1, cutoff)), None)


def minus_one_unsets(field: str) -> bool:
    return _Unset in RuntimeConfig.model_fields[field].metadata


def _query_identity(url: str) -> dict[str, int]:
    """The rank and world size in a URL's query, as torch reads them."""
    query = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    query.pop("use_libuv", None)  # It chooses between two servers that speak alike.
    if query.keys() not in (set(), {"rank", "world_size"}):
        raise ValueError("a query may hold only rank and world_size together, and use_libuv")
    if not all(text.isdecimal() for text in query.values()):
        raise ValueError("the query's rank and world_size must be whole numbers")
    return {name: int(text) for name, text in query.items()}


def split_init_method(config: RuntimeConfig) -> tuple[str, dict[str, int]]:
    """The URL where the ranks meet, without its query, and the identity that the query gives."""
    url = config.init_method or "env://"
    return url.partition("?")[0], _query_identity(url)


def _device_name(text: str) -> str:
    try:
        device = torch.device(text)
    except RuntimeError:
        device = None
    # torch wraps an index above 127 round in silence.
    if device is None or device.type == "meta" or str(device) != text:
        raise ValueError(f'{text!r} is not a device to compute on; use "cpu", "cuda" or "cuda:1"')
    return "cpu" if device.type == "cpu" else text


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
