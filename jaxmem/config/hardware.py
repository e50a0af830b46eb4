"""Accelerator specifications, and parsing of hardware names such as v5p-128.

TPU memory sizes and peak rates are from JAX; interconnect bandwidths are from "How to Scale Your Model".
"""

import re
from dataclasses import dataclass
from typing import Self

from jaxmem.errors import InputError

USABLE_MEMORY_FRACTION = 0.9  # The runtime reserves the rest.
PCIE_BANDWIDTH = 1.5e10  # Bytes per second.


@dataclass(frozen=True)
class ChipSpec:
    """One accelerator chip. Bandwidths are in bytes per second; those of links are outbound, per chip."""

    platform: str
    device_kinds: tuple[str, ...]  # Substrings of JAX's `device_kind`.
    memory_bytes: float
    peak_flops: float  # Dense bfloat16.
    memory_bandwidth: float
    interconnect_bandwidth: float  # Along one ring of a TPU slice, or within a GPU node.
    network_bandwidth: float  # To other slices or nodes.
    num_cores: int = 1  # The size in a TPU name counts cores.


CHIP_SPECS = {
    "v4": ChipSpec("tpu", ("TPU v4",), 34.4e9, 275e12, 1.23e12, 9e10, 6e9, num_cores=2),
    "v5e": ChipSpec("tpu", ("TPU v5 lite", "TPU v5e"), 17.2e9, 197e12, 8.2e11, 1e11, 3e9),
    "v5p": ChipSpec("tpu", ("TPU v5",), 103e9, 459e12, 2.46e12, 2e11, 6e9, num_cores=2),
    "v6e": ChipSpec("tpu", ("TPU v6",), 34.4e9, 920e12, 1.64e12, 2e11, 6e9),
    "a100": ChipSpec("gpu", ("A100",), 85e9, 312e12, 2.04e12, 3e11, 2.5e10),
    "h100": ChipSpec("gpu", ("H100", "H200"), 85e9, 989e12, 3.35e12, 4.5e11, 5e10),
}
GPUS_PER_NODE = 8


def find_chip_spec(device_kind: str) -> ChipSpec | None:
    return next((chip for chip in CHIP_SPECS.values() if any(kind in device_kind for kind in chip.device_kinds)), None)


@dataclass(frozen=True)
class HardwareSpec:
    name: str
    chip: ChipSpec
    num_chips: int
    num_slices: int  # TPU slices or GPU nodes.

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_MEMORY_FRACTION * self.chip.memory_bytes)

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse a name such as v5p-128, 2xv6e-64 (two slices), a100-8 or 8xA100."""
        normalized_name = re.sub(r"[\s_]|-?80gb", "", name.lower()).replace("v5litepod", "v5e")
        match = re.fullmatch(r"(?:([1-9]\d{0,3})[x\u00d7])?([a-z]\w+?)(?:[-x]([1-9]\d{0,4}))?", normalized_name)
        if not match or match[2] not in CHIP_SPECS:
            raise InputError(
                f"--hardware {name}: expected one of {', '.join(CHIP_SPECS)} and a size, such as v5p-128 or a100-8"
            )
        family, chip = match[2], CHIP_SPECS[match[2]]
        multiplier, size = int(match[1] or 1), int(match[3] or chip.num_cores)
        if size % chip.num_cores:
            raise InputError(f"--hardware {name}: the size of a {family} counts cores (2 per chip), so it must be even")
        num_chips = multiplier * size // chip.num_cores
        if chip.platform == "tpu":
            return cls(f"{multiplier}x" * (multiplier > 1) + f"{family}-{size}", chip, num_chips, multiplier)
        if num_chips > GPUS_PER_NODE and num_chips % GPUS_PER_NODE:
            raise InputError(f"--hardware {name}: more than one node needs a multiple of {GPUS_PER_NODE} GPUs")
        return cls(f"{family}-{num_chips}", chip, num_chips, max(num_chips // GPUS_PER_NODE, 1))
