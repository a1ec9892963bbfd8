"""The spellings that each setting accepts, as pydantic validators that return the one spelling."""

from __future__ import annotations

import ipaddress
import numbers
import re
import signal
from collections.abc import Iterable
from importlib.metadata import entry_points
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist

# torch's implementations of NCCL. Like "nccl", each is valid on any build, so that a config can be
# written on one machine for another. The start checks that this build has it.
_NCCL_BACKENDS = ("nccl2", "nccl-lazy", "nccl-legacy")


def whole_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {value}")
    return int(value) if isinstance(value, numbers.Integral) else value


def minus_one_is_unset(value: object) -> object:
    """As in torch's `init_process_group`, and in the defaults of most scripts' options."""
    return None if str(value).strip() == "-1" else value


def _signal_name(value: object) -> str:
    text = str(whole_number(value)).strip().upper()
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


def signal_names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.findall(r"""[^\s,;\[\]()"']+""", value)
    elif not isinstance(value, Iterable):
        value = [] if value is None else [value]
    names = [_signal_name(item) for item in value]
    # A set's order differs between processes, and ranks compare their configs.
    return tuple(dict.fromkeys(sorted(names) if isinstance(value, set | frozenset) else names))


def backend(value: str) -> str:
    text = re.sub(r"\s*([:,])\s*", r"\1", value.strip().lower())
    names = [text]
    if ":" in text or "," in text:
        pairs = [part.split(":") for part in text.split(",")]
        if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) != len(pairs):
            raise ValueError('expected one backend a device type, as in "cpu:gloo,cuda:nccl"')
        for device_type, _ in pairs:
            _device_name(device_type)
        names = [name for _, name in pairs]
    known = [name for name in dist.Backend.backend_list if name != "undefined"]
    for name in names:
        if name not in known and name not in _NCCL_BACKENDS and not _is_installed(name):
            raise ValueError(f"torch has no backend {name!r}; it knows {', '.join(known)}")
    return text


def _is_installed(backend: str) -> bool:
    """From 2.14, torch lists a backend that has an entry point only once a group has used it."""
    return any(e.name.lower() == backend for e in entry_points(group="torch.distributed.backends"))


def device(value: object) -> str | None:
    if value is None:
        return None
    text = str(whole_number(value)).strip().lower()
    if text.isdecimal():
        # Without `check_available` this only asks how torch was built.
        accelerator = torch.accelerator.current_accelerator()
        text = f"{accelerator.type if accelerator else 'cuda'}:{text}"
    return _device_name(text)


def _device_name(text: str) -> str:
    try:
        device = torch.device(text)
    except RuntimeError:
        device = None
    # torch wraps an index above 127 round in silence.
    if device is None or device.type == "meta" or str(device) != text:
        raise ValueError(f'{text!r} is not a device to compute on; use "cpu", "cuda" or "cuda:1"')
    return "cpu" if device.type == "cpu" else text


def address(value: str) -> str:
    host = value.strip()
    if re.fullmatch(r"[\w.-]+", host):
        return host
    try:
        return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        raise ValueError("expected one host name or IP address, with no scheme or port") from None


def init_method(value: str) -> str:
    scheme, separator, rest = value.strip().partition("://")
    scheme = scheme.lower()
    text = scheme + separator + rest
    query_identity(text)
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


def query_identity(url: str) -> dict[str, int]:
    """The rank and world size in a URL's query, as torch reads them."""
    query = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    query.pop("use_libuv", None)  # It chooses between two servers that speak alike.
    if query.keys() not in (set(), {"rank", "world_size"}):
        raise ValueError("a query may hold only rank and world_size together, and use_libuv")
    if not all(text.isdecimal() for text in query.values()):
        raise ValueError("the query's rank and world_size must be whole numbers")
    return {name: int(text) for name, text in query.items()}


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value
