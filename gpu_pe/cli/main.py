"""Parses the command line, runs one subcommand, and prints its summary or error.

A subcommand is a module with ``configure_parser(parser)`` and ``run_command(args) -> Summary``.
The latter imports the engine, so that ``--help`` is fast. Its docstring's first line is its help.
"""

import argparse
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import gpu_pe
from gpu_pe.cli.signals import use_default_signal_actions
from gpu_pe.progress import show_progress

COMMANDS = (
    "embed",
    "project",
    "diagnose",
    "affine",
    "groups",
    "dbrda",
    "mantel",
    "classify",
    "cluster",
    "neighbors",
    "distances",
    "info",
)
_GC_THRESHOLD = 1_000_000  # at the default, collections slow the import of scikit-learn


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-pe", description="Signed embeddings of any distance matrix."
    )
    parser.add_argument("--version", action="version", version=f"gpu-pe {gpu_pe.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"gpu_pe.cli.{name}")
        description = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name, help=description.partition("\n")[0], description=description, allow_abbrev=False
        )
        module.configure_parser(command)
        command.add_argument("--json", action="store_true", help="print the summary as JSON")
        command.set_defaults(run=module.run_command, reject=command.error)
        command.usage = _format_usage(command)
    return parser


def _format_usage(command: argparse.ArgumentParser) -> str:
    """Only the required arguments, so that the error that follows stays visible."""
    files = [a.dest if a.required else f"[{a.dest}]" for a in command._get_positional_actions()]
    flags = [
        f"{a.option_strings[0]} {a.metavar}" for a in command._get_optional_actions() if a.required
    ]
    return " ".join(["%(prog)s", *files, *flags, "[options, listed by -h]"])


def main(argv: Sequence[str] | None = None) -> int:
    """Without ``argv`` this is the process's entry point, and it configures the process."""
    if argv is not None:
        return _dispatch_command(argv)
    gc.set_threshold(_GC_THRESHOLD)
    with use_default_signal_actions():
        status = _dispatch_command(sys.argv[1:])
    gc.freeze()  # skips the collection at exit
    return status


def _dispatch_command(argv: Sequence[str]) -> int:
    args, unknown = build_parser().parse_known_args(argv)
    if unknown:
        args.reject(f"unrecognized arguments: {' '.join(unknown)}")
    args.argv = list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ID may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with show_progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *location: _print_message(f"warning: {message}")
            summary = args.run(args)
        print(json.dumps(summary.fields, indent=2, allow_nan=False) if args.json else summary.text)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _print_message("interrupted")
        return 130
    except OSError as error:
        _print_message(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
        return 1
    except (ValueError, MemoryError) as error:
        _print_message(f"error: {str(error) or 'out of memory'}")
        return 1
    return 0


def _print_message(message: str) -> None:
    print(f"gpu-pe: {message}", file=sys.stderr)
