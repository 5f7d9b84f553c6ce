"""The GPUs whose peak rate, memory and power are known."""

import re
from dataclasses import dataclass

from isoflop.errors import UserError


@dataclass(frozen=True)
class Gpu:
    name: str
    peak_flops: float
    """The dense bf16 FLOP/s with fp32 accumulation. Data sheets lead with the sparse figure, which is twice this."""
    memory_bytes: float
    watts: float
    """The board's power limit."""
    fp32_flops: float
    """The FLOP/s without tensor cores, which is how torch multiplies fp32 by default."""
    bandwidth: float
    """The memory bandwidth in bytes a second."""
    bf16: bool = True
    """Whether the card has native bf16. If not, `peak_flops` is that of fp16."""


# Each card, and the name that its driver reports.
_CARDS = (
    (Gpu("h100", 989e12, 80e9, 700, 67e12, 3.35e12), "H100 80GB HBM3"),
    (Gpu("h100-pcie", 756e12, 80e9, 350, 51e12, 2e12), "H100 PCIe"),
    (Gpu("h100-nvl", 835e12, 94e9, 400, 60e12, 3.9e12), "H100 NVL"),
    (Gpu("h200", 989e12, 141e9, 700, 67e12, 4.8e12), "H200"),
    (Gpu("h200-nvl", 835e12, 141e9, 600, 60e12, 4.8e12), "H200 NVL"),
    (Gpu("b200", 2250e12, 180e9, 1000, 75e12, 7.7e12), "B200"),
    (Gpu("a100", 312e12, 80e9, 400, 19.5e12, 2.04e12), "A100-SXM4-80GB"),
    (Gpu("a100-40gb", 312e12, 40e9, 400, 19.5e12, 1.56e12), "A100-SXM4-40GB"),
    (Gpu("a100-pcie", 312e12, 80e9, 300, 19.5e12, 1.94e12), "A100 80GB PCIe"),
    (Gpu("a100-pcie-40gb", 312e12, 40e9, 250, 19.5e12, 1.56e12), "A100-PCIE-40GB"),
    (Gpu("l40s", 362e12, 48e9, 350, 91.6e12, 864e9), "L40S"),
    (Gpu("l4", 121e12, 24e9, 72, 30.3e12, 300e9), "L4"),
    (Gpu("a10g", 70e12, 24e9, 300, 35e12, 600e9), "A10G"),  # the A10's 125e12 is often quoted for it
    (Gpu("t4", 65e12, 16e9, 70, 8.1e12, 320e9, bf16=False), "Tesla T4"),
    (Gpu("rtx3090", 71e12, 24e9, 350, 35.6e12, 936e9), "GeForce RTX 3090"),
    (Gpu("rtx4090", 165e12, 24e9, 450, 82.6e12, 1.01e12), "GeForce RTX 4090"),
    (Gpu("rtx5090", 209.5e12, 32e9, 575, 104.8e12, 1.79e12), "GeForce RTX 5090"),
)
GPUS = {gpu.name: gpu for gpu, _ in _CARDS}
_NICKNAMES = {
    "h100": ("h100-sxm", "h100-sxm5", "h100-80gb"),
    "h200": ("h200-sxm",),
    "a100": ("a100-sxm", "a100-80gb"),
    "rtx3090": ("3090",),
    "rtx4090": ("4090",),
    "rtx5090": ("5090",),
}


def _key(name: str) -> str:
    return re.sub(r"nvidia|[\s_-]", "", name.lower())


def gpu_matching(device_name: str) -> Gpu | None:
    """The card that `torch.cuda.get_device_name` names, or None.

    The whole name must match: a laptop part or a MIG slice contains a known name but has a fraction of its peak.
    """
    return next((gpu for gpu, reported in _CARDS if _key(reported) == _key(device_name)), None)


def gpu_named(name: str, rate_option: str = "--rate ") -> Gpu:
    """The card that a user means by "h100", "H100 SXM" or "NVIDIA H100 80GB HBM3"."""
    for gpu, reported in _CARDS:
        if _key(name) in map(_key, (gpu.name, reported, *_NICKNAMES.get(gpu.name, ()))):
            return gpu
    raise UserError(
        f"Unknown GPU {name!r}. The known ones are {', '.join(GPUS)}. "
        f"For another, give its sustained rate in FLOP/s, as in {rate_option}1.5e14."
    )
