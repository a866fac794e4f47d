"""The `gpupool` command."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import math
import sys
from collections.abc import Sequence

from gpupool.devices.discovery import survey
from gpupool.devices.drivers import INSTALL_ADVICE
from gpupool.devices.info import DeviceInfo
from gpupool.devices.selection import for_pool, from_environment
from gpupool.diagnostics import doctor, tables
from gpupool.errors import GpuPoolError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    logger = logging.getLogger("gpupool")
    logger.disabled = True  # each command reports bad drivers in its own way
    try:
        if options.command == "doctor":
            return 0 if doctor.examine(options.timeout) else 1
        _list_devices(options.timeout, options.json)
        return 0
    except GpuPoolError as error:
        print(f"gpupool: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        logger.disabled = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpupool", description="List and test OpenCL devices.")
    commands = parser.add_subparsers(dest="command", required=True)
    devices = commands.add_parser("devices", help="list the devices")
    devices.add_argument("--json", action="store_true", help="print every field, as JSON")
    for command in (devices, commands.add_parser("doctor", help="test each driver")):
        command.add_argument(
            "--timeout",
            type=seconds,
            default=30,
            help="seconds after which a driver counts as hung (default: %(default)s)",
        )
    return parser


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)  # argparse says "invalid seconds value"
    return float(text)


def _list_devices(timeout: float, as_json: bool) -> None:
    with survey(timeout) as found:
        pass
    if as_json:
        print(json.dumps([dataclasses.asdict(device) for device in found.devices], indent=2))
    elif found.devices:
        chosen = for_pool(from_environment(), found.devices)
        headings = ["index", "kind", "name", "platform", "memory", "fp64", "in Pool()"]
        print(tables.as_text([headings, *(_row(d, d in chosen) for d in found.devices)]))
    for driver, problem in found.problems.items():
        print(f"The driver {driver} {problem}", file=sys.stderr)
    if not found.devices:
        print(f"No OpenCL device was found. {INSTALL_ADVICE}", file=sys.stderr)


def _row(device: DeviceInfo, chosen: bool) -> list[str]:
    kind = "simulator" if device.simulator else device.kind
    flags = ["yes" if flag else "no" for flag in (device.fp64, chosen)]
    memory = f"{device.memory / 2**30:.1f} GiB"
    return [str(device.index), kind, device.name, device.platform, memory, *flags]
