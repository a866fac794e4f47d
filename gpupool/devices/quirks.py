"""Known driver faults, and the build options that steer around them."""

import re
from collections.abc import Callable

from gpupool.devices.info import DeviceInfo

# complex.h reads this as a default only, so a user's own choice of layout redefines nothing.
FRAGILE_STRUCTS = "-DGPUPOOL_FRAGILE_STRUCTS"


def apple_mishandles_structs(device: DeviceInfo) -> bool:
    """Complex structs fail on its Radeons, and as kernel arguments on its CPUs.

    https://github.com/inducer/pyopencl/issues/163, and pyopencl's `has_struct_arg_count_bug`.
    """
    return device.platform == "Apple"


def early_pocl_miscounts_struct_arguments(device: DeviceInfo) -> bool:
    """Up to 0.14, a complex struct passed by value can crash it.

    https://github.com/pocl/pocl/issues/372
    """
    is_early = re.match(r"0\.\d", device.driver_version) is not None
    return device.platform == "Portable Computing Language" and is_early


QUIRKS: dict[Callable[[DeviceInfo], bool], str] = {
    apple_mishandles_structs: FRAGILE_STRUCTS,
    early_pocl_miscounts_struct_arguments: FRAGILE_STRUCTS,
}


def build_options(device: DeviceInfo) -> list[str]:
    """The options that every program built for `device` needs."""
    return [option for affects, option in QUIRKS.items() if affects(device)]
