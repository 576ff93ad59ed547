"""The `tpusim` command."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import tpusim
from tpusim.bundled import bundled_scenarios, headline
from tpusim.devices.faults import InputError
from tpusim.files import check_writable, write_arrays, write_bytes
from tpusim.flags import make_parser

_BAD_INPUT = 2
_INTERRUPTED = 130
_READER_LEFT = 141
_READ = ("program", "inputs", "recording", "first", "second")
_WRITTEN = ("record", "json", "outputs", "trace", "html")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    parser = make_parser()
    options = vars(parser.parse_args(words[:split]))
    if script_arguments := words[split + 1 :]:
        if "program" not in options:
            parser.error(f"{options['verb']} takes no arguments after --")
        options["args"] = script_arguments
    try:
        return _execute(options.pop("verb"), options)
    except InputError as error:
        print(f"tpusim: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("tpusim: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python's own last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_LEFT


def _execute(verb: str, options: dict[str, Any]) -> int:
    if verb == "scenarios":
        for name, path in bundled_scenarios().items():
            print(f"{name:<26}{headline(path)}", flush=True)
        return 0
    _check_nothing_is_overwritten(options)
    json_file, outputs_file = options.pop("json", None), options.pop("outputs", None)
    for path in filter(None, (json_file, outputs_file)):
        check_writable(path)
    report = getattr(tpusim, verb)(**options)
    if json_file:
        write_bytes(json_file, json.dumps(report.to_json(), indent=2).encode() + b"\n")
    if outputs_file and report.ok:
        write_arrays(outputs_file, report.outputs)
    # A script's standard output is its own.
    is_script = verb == "run" and options["program"].lower().endswith(".py")
    print(report, file=sys.stderr if is_script else sys.stdout, flush=True)
    return int(report.exit_code)


def _check_nothing_is_overwritten(options: dict[str, Any]) -> None:
    """A device, such as /dev/null, can take any number of them."""
    uses: dict[str, str] = {}
    for name in filter(options.get, (*_READ, *_WRITTEN)):
        path = os.path.realpath(options[name])
        if name in _WRITTEN and path in uses and (os.path.isfile(path) or not os.path.exists(path)):
            raise InputError(f"--{name} would overwrite {options[name]}, which is also {uses[path]}.")
        if name in _WRITTEN or os.path.exists(path):  # A scenario's name is no file.
            uses[path] = f"given to --{name}" if name in _WRITTEN else "an input"
