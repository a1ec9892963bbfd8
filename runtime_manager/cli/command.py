"""Parse the command line, and turn what users can get wrong into plain messages."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from runtime_manager.cli.ranks import check_nproc
from runtime_manager.demo.inputs import DemoError
from runtime_manager.errors import ConfigError, DistributedRuntimeError

PROGRAM = "runtime-manager"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = _parser().parse_args(argv)
    nproc = getattr(options, "nproc", None)
    try:
        if options.command == "status":
            from runtime_manager.cli.status import run_status

            return run_status(options.pid, options.json, options.watch)
        check_nproc(nproc)
        if options.command == "doctor":
            from runtime_manager.cli.doctor import run_doctor

            return run_doctor(nproc, as_json=options.json)
        from runtime_manager.cli.demo import run_demo

        run_demo(nproc, options.text, options.steps, options.out)
        return 0
    except (DemoError, ConfigError) as error:
        message = f"error: {error}"
    except DistributedRuntimeError as error:
        plain = isinstance(error.__cause__, DemoError | ConfigError)
        message = f"error: {error.__cause__}" if plain else f"{type(error).__name__}: {error}"
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    sys.stderr.write(f"{PROGRAM}: {message}\n")  # One write, since ranks may share the stream.
    return 1


def _parser() -> argparse.ArgumentParser:
    # Both levels take these. Without a default, the second does not overwrite the first.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument(
        "--nproc", type=_count, metavar="N", help="start N ranks on this machine, with no launcher"
    )
    # Some launchers add this. They set the variable too, and that is what the runtime reads.
    common.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)

    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        parents=[common],
        description="Run alone, with --nproc N, or under torchrun, srun or mpirun.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    about = "check that the ranks find each other and compute right; exit non-zero on a fault"
    doctor = commands.add_parser("doctor", parents=[common], help=about, description=about)
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")

    about = "ask a job that runs on this host what its ranks are doing, and who holds it up"
    status = commands.add_parser("status", help=about, description=about)
    status.add_argument(
        "pid", nargs="?", type=_count, help="of a rank or its launcher (default: your only job)"
    )
    status.add_argument("--json", action="store_true", help="print the answer as JSON")
    status.add_argument("--watch", action="store_true", help="ask again every second")

    about = "train a small byte-level transformer, and print its validation loss"
    demo = commands.add_parser("demo", parents=[common], help=about, description=about)
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="any file (default: Python's language reference)"
    )
    demo.add_argument(
        "--steps", type=_count, default=300, metavar="N", help="steps (default: %(default)s)"
    )
    demo.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="save a checkpoint here, also on SIGTERM or SIGUSR1, and resume from it",
    )
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, at least 1, not {text!r}")
    return int(text)
