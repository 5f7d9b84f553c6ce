"""The GPUs that torch sees. The launcher asks this too, so it imports nothing slower than torch."""

import re
import warnings

import torch

from isoflop.errors import UserError

INSTALL = "pip install torch==2.11.0+{0} --index-url https://download.pytorch.org/whl/{0}"
INSTALL_CU126 = INSTALL.format("cu126")
"""This build has kernels for compute capabilities 5.0 to 9.0, and runs on any CUDA 12 driver."""
INSTALL_CU128 = INSTALL.format("cu128")
"""This build has kernels for Blackwell: compute capabilities 10.0 and 12.0."""


def gpu_names(precision: str) -> list[str]:
    """Name the visible GPUs. Refuses a machine with none, or with one that this torch cannot use in `precision`."""
    with warnings.catch_warnings(record=True) as caught:  # torch says only in a warning why it sees no GPU
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            raise UserError(_no_gpu(" ".join(str(warning.message) for warning in caught)))
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for card in cards:
        problems = []
        if not _has_kernels(card.major, card.minor):
            install = INSTALL_CU126 if card.major < 10 else INSTALL_CU128
            problems.append(
                f"This torch ({torch.__version__}) has no kernels for {card.name}, of compute capability "
                f"{card.major}.{card.minor}. Install one that has: {install}"
            )
        # torch.cuda.is_bf16_supported() also says yes where bf16 is only emulated.
        if precision == "bf16" and card.major < 8:
            problems.append(f"{card.name} has no native bf16. Use a newer GPU, or add recipe.precision=fp32.")
        if problems:
            raise UserError("\n".join(problems))
    return [card.name for card in cards]


def _no_gpu(warning: str) -> str:
    if found := re.search(r"too old \(found version (\d+)\)", warning):
        major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
        problem = (
            f"The NVIDIA driver here supports CUDA {major}.{minor}, and this torch ({torch.__version__}) "
            f"needs CUDA {torch.version.cuda}. Update the driver"
        )
        if major < 12:
            return f"{problem}, or rent another machine: every torch from 2.11 needs CUDA 12 or later."
        blackwell = " (cu128 for a B200 or an RTX 50)" if (major, minor) >= (12, 8) else ""
        return f"{problem}, or install a torch for it{blackwell}: {INSTALL_CU126}"
    cause = "torch sees no CUDA GPU" if torch.version.cuda else f"this torch ({torch.__version__}) has no CUDA"
    detail = f" ({warning.partition('(Triggered')[0].strip()})" if warning else ""
    return (
        f"This experiment is for a GPU, and {cause}{detail}. Run it where there is one, or with launcher=slurm. "
        "On a CPU, use experiment=demo, or add train.device=cpu recipe.precision=fp32."
    )


def _has_kernels(major: int, minor: int) -> bool:
    """Machine code (sm_) runs on the later cards of its major version, and PTX (compute_) on every later card."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(its_major), int(its_minor)) <= (major, minor) and (kind == "compute" or int(its_major) == major)
        for kind, its_major, its_minor in built
    )
