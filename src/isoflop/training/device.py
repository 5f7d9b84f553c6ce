"""Describes the device, and chooses the micro-batch, compilation and CUDA graph for a job on it."""

import functools
import platform
import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator

from isoflop.config.recipe import BUILT_IN_OPTIMIZERS
from isoflop.config.schema import TrainConfig
from isoflop.errors import UserError
from isoflop.laws.gpus import gpu_matching
from isoflop.planning.footprint import CPU_MEMORY_BYTES, choose_micro_batch
from isoflop.planning.runs import Run
from isoflop.planning.speed import repays_compiling
from isoflop.training.distributed import rank_slice
from isoflop.training.step import StepPath


@dataclass(frozen=True)
class Device:
    name: str
    peak_flops: float
    peak_measured: bool
    memory_bytes: int


def _measured_peak(device: torch.device, precision: str) -> float:
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    matrix = matrix.to(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    # On a CPU, count only this process's time: neighbours on its core would otherwise lower the peak.
    clock, fastest = time.perf_counter if device.type == "cuda" else time.process_time, float("inf")
    for _ in range(8):
        start = clock()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, clock() - start)
    return 2 * side**3 / fastest


@functools.cache
def describe(device: torch.device, precision: str) -> Device:
    if device.type != "cuda":
        return Device(f"{platform.machine()} CPU core", _measured_peak(device, precision), True, CPU_MEMORY_BYTES)
    card = torch.cuda.get_device_properties(device)
    known = gpu_matching(card.name) if precision == "bf16" else None
    peak = known.peak_flops if known else _measured_peak(device, precision)
    return Device(card.name, peak, known is None, card.total_memory)


def choose_path(
    accelerator: Accelerator, runs: Sequence[Run], train: TrainConfig, limit: int | None = None
) -> StepPath:
    """Choose how to step one job's missing runs. `limit` caps the micro-batch after running out of memory."""
    run, ranks = runs[0], accelerator.num_processes
    sequences = run.sequences
    if sequences < ranks:
        raise UserError(
            f"A batch of {sequences} sequences cannot be split over {ranks} GPUs. Lower launcher.gpus_per_job, "
            "or keep small models on one GPU with launcher.large_params."
        )
    device = describe(accelerator.device, run.hyper.precision)
    share = rank_slice(sequences, accelerator.process_index, ranks)
    local = share.stop - share.start
    on_gpu = accelerator.device.type == "cuda"
    # Elsewhere a grouped product loops over experts on the host, which neither compiles nor can be captured.
    traceable = not run.shape.experts or (
        on_gpu and run.hyper.precision == "bf16" and torch.cuda.get_device_capability()[0] in (9, 10)
    )
    # Compiled or replayed code would draw other random numbers, so the self-check could not hold it to eager PyTorch.
    traceable = traceable and not (run.shape.built and run.shape.built.random)
    wanted = on_gpu and repays_compiling(runs, device.peak_flops * ranks) if train.compile == "auto" else train.compile
    return StepPath(
        micro_batch=choose_micro_batch(run, local, train, device.memory_bytes, limit),
        compiled=traceable and wanted,
        cuda_graph=traceable
        and on_gpu
        and ranks == 1
        and train.cuda_graph
        and run.hyper.optimizer in BUILT_IN_OPTIMIZERS,
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Recognise running out of memory, even where the compiler or a graph's capture has wrapped the error."""
    if error is None:
        return False
    return (
        isinstance(error, torch.OutOfMemoryError)
        or any(text in str(error) for text in ("out of memory", "can't allocate memory", "ALLOC_FAILED"))
        or is_out_of_memory(error.__cause__ or error.__context__)
    )


def release_memory(accelerator: Accelerator) -> None:
    """Forget the models that were prepared, collect them, and hand their memory back to the device."""
    accelerator.free_memory()
    if accelerator.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory_bytes(device: torch.device) -> int:
    """Return the peak since the job began on a GPU, and since the worker began on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)
