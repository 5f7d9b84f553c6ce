"""What the ranks of one job share: a process group, rank 0's decisions, and each batch."""

import os
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from accelerate.utils import broadcast_object_list, parse_flag_from_env

T = TypeVar("T")


def init_single_node(store_file: Path) -> None:
    """If all ranks are on this machine, join them through a file. Accelerate would open a port to the network."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if 1 < ranks == int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        backend = "gloo" if parse_flag_from_env("ACCELERATE_USE_CPU") else "nccl"
        store = dist.FileStore(str(store_file), ranks)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=ranks)


def broadcast(value: T) -> T:
    """Return rank 0's value. Only that rank reads the clock and the disk, so that all ranks decide alike."""
    shared: list[T] = broadcast_object_list([value])
    return shared[0]


def rank_slice(sequences: int, rank: int, ranks: int) -> slice:
    """Return the sequences of a batch that one rank takes. Any number of ranks covers the same batch."""
    return slice(sequences * rank // ranks, sequences * (rank + 1) // ranks)
