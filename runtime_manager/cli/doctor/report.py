"""The doctor's report as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from runtime_manager.errors import group_ranks, name_ranks

_VERSIONS = {"python": "python", "torch": "torch", "runtime-manager": "runtime_manager"}
_FLOAT32 = {False: "full", True: "reduced", None: "failed"}


def render(report: dict[str, Any]) -> str:
    sections: dict[str, Iterable[str]]
    if ranks := report["ranks"]:
        sections = {
            "Ranks": _rank_table(ranks),
            "Where rank 0's values came from": [report["description"]],
            "Variables": _variables(ranks),
            "Self-test of the collectives": _self_test(ranks, report["speed"]),
            "Precision probe": _precision(ranks),
        }
    else:
        me = report["this_process"]
        sections = {
            "This process": _table(
                [["host", *_VERSIONS], [me["host"], *(me[key] for key in _VERSIONS.values())]]
            ),
            "Variables": [f"{name}={value}" for name, value in me["variables"].items()],
        }
    sections["Faults"] = report["faults"]
    sections["Advice"] = report["advice"]
    bodies = {title: "\n".join(lines) for title, lines in sections.items()}
    parts = [f"{title}\n{textwrap.indent(body, '  ')}" for title, body in bodies.items() if body]
    verdict = "OK: no fault found." if report["ok"] else "FAILED: see the faults above."
    return "\n\n".join([*parts, verdict]) + "\n"


def _rank_table(ranks: list[dict[str, Any]]) -> list[str]:
    rows: list[list[object]] = [["rank", "local", "host", "device", "backend", *_VERSIONS]]
    for rank in ranks:
        device = rank["device"] + (f" ({rank['device_name']})" if rank["device_name"] else "")
        place = [rank["rank"], rank["local_rank"], rank["host"], device, rank["backend"]]
        rows.append([*place, *(rank[key] for key in _VERSIONS.values())])
    return _table(rows)


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows]


def _variables(ranks: list[dict[str, Any]]) -> Iterable[str]:
    for name in sorted({name for rank in ranks for name in rank["variables"]}):
        having = (rank for rank in ranks if name in rank["variables"])
        holders = group_ranks((rank["rank"], rank["variables"][name]) for rank in having)
        shown = [
            value if len(group) == len(ranks) else f"{value} ({name_ranks(group)})"
            for value, group in holders.items()
        ]
        yield f"{name}={', '.join(shown[:4])}{', ...' if shown[4:] else ''}"


def _self_test(ranks: list[dict[str, Any]], speed: dict[str, float] | None) -> Iterable[str]:
    tests = ranks[0]["self_test"]
    right = sum(all(rank["self_test"].get(test) for rank in ranks) for test in tests)
    yield f"{right} of {len(tests)} results are right on every rank"
    if speed is None:
        yield "latency and bandwidth: not measured with one rank"
        return
    yield (
        f"latency: {speed['barrier_latency_us']:g} us for a barrier, "
        f"{speed['all_reduce_latency_us']:g} us for an all_reduce of one element"
    )
    yield (
        f"bandwidth: {speed['bandwidth_mib_per_s']:g} MiB/s "
        f"in an all_reduce of {speed['bandwidth_payload_mib']} MiB"
    )


def _precision(ranks: list[dict[str, Any]]) -> Iterable[str]:
    for result, word in _FLOAT32.items():
        if group := [rank["rank"] for rank in ranks if rank["reduced_precision"] is result]:
            yield f"float32 precision: {word} on {name_ranks(group)}"
