"""Replays a function as one CUDA graph, which takes the cost of launching kernels out of a small model's step."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

WARMUP_CALLS = 3


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Return the stream that all jobs share, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


class CudaGraphed:
    """Wraps a function that reads and updates tensors at fixed addresses. Every call runs it exactly once.

    The first calls run it as it is, so that compilation, autotuning and lazy allocation are over before capture.
    The tensor that a call returns is overwritten by the next.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function
        self._stream = _side_stream()
        self._calls = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self) -> Tensor:
        self._calls += 1
        if self._calls < WARMUP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                output = self._function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return output
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            # Capture records the kernels without running them. Other threads may go on using CUDA meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                output = self._function()
            self._captured = graph, output
        graph, output = self._captured
        graph.replay()
        return output
