"""Finds the cards that d4r has kernels for."""

from dataclasses import replace
from typing import NamedTuple

from hip import hip

from d4r.device.contract import DeviceInfo, UnavailableError
from d4r_hip.native import call
from d4r_shaders.known_targets import AMD, AMD_SUMMARY

_NO_RUNTIME = (
    "the HIP runtime (libamdhip64) was not found; install ROCm 6.3 or later (https://rocm.docs.amd.com), "
    "and set ROCM_PATH if it is not in /opt/rocm"
)


class Adapter(NamedTuple):
    ordinal: int
    """This is HIP's number for the card, which counts unsupported cards too."""
    info: DeviceInfo


def _count() -> int:
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError as error:
        raise UnavailableError(_NO_RUNTIME) from error
    if status != hip.hipError_t.hipSuccess or not count:
        raise UnavailableError(
            f"the HIP runtime finds no card ({status.name}); it needs a Radeon, the amdgpu driver, and on "
            "Linux access to /dev/kfd, which the groups `render` and `video` have"
        )
    return int(count)


def adapters() -> list[Adapter]:
    found: list[Adapter] = []
    others = []
    for ordinal in range(_count()):
        card = call("hipGetDeviceProperties", ordinal)
        architecture = card.gcnArchName.partition(":")[0]  # Features follow, as in gfx1030:xnack-.
        name = f"{card.name} ({architecture})"
        if architecture not in AMD:
            others.append(name)
            continue
        version = call("hipRuntimeGetVersion")
        info = DeviceInfo(
            index=len(found),
            name=name,
            kind="integrated" if card.integrated else "discrete",
            driver=f"HIP {version // 10_000_000}.{version // 100_000 % 100}",
            # On RDNA, HIP counts pairs of compute units.
            target=replace(AMD[architecture], compute_units=2 * card.multiProcessorCount),
            memory=card.totalGlobalMem,
        )
        found.append(Adapter(ordinal, info))
    if not found:
        raise UnavailableError(
            f"it supports {AMD_SUMMARY}, and not {', '.join(others)}; use the vulkan backend for that card"
        )
    return found
