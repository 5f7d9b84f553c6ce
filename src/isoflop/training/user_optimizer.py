"""A user's own torch optimizer, named as module:function. docs/planning.md gives the contract.

It never runs in a CUDA graph, which would freeze its rate and every branch on a step count.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from isoflop.config import user_code
from isoflop.errors import UserError, one_line
from isoflop.planning.hyper import Hyper
from isoflop.training.language_model import LanguageModel
from isoflop.training.optimizer_state import pack, unpack

KEY = "recipe.optimizer"
STEPS = "optimizer.steps"
TRIAL_STEPS = 2
GPU_TOLERANCE = 1e-3
"""Some CUDA kernels sum in no fixed order, so there a resumed step may be off by this share of its update."""


def weight_groups(model: LanguageModel, hyper: Hyper) -> list[dict[str, Any]]:
    """Group the blocks' matrices, the other weights that decay, and the rest. An empty group is left out."""
    hidden, decayed = model.hidden_matrices(), model.decayed()
    names: dict[tuple[bool, bool], list[str]] = {(True, True): [], (False, True): [], (False, False): []}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            names.setdefault((name in hidden, name in decayed), []).append(name)
    return [
        {
            "params": list(map(model.get_parameter, group)),
            "names": group,
            "weight_decay": hyper.weight_decay if decays else 0.0,
            "hidden": is_hidden,
            **({"rows": [hidden[name] for name in group]} if is_hidden else {}),
        }
        for (is_hidden, decays), group in names.items()
        if group
    ]


class UserOptimizer:
    """Follows the schedule and resumes exactly. An optimizer that cannot is refused, after a trial of a few steps."""

    _optimizer: torch.optim.Optimizer

    def __init__(self, model: LanguageModel, hyper: Hyper) -> None:
        self._model, self._hyper, self._function = model, hyper, user_code.load(hyper.optimizer, KEY)
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._device = next(model.parameters()).device
        start = self._copy_weights()
        with self._blamed("could not be called with (groups, lr=...)"):
            self._build()
        self._check_resuming()
        self._check_rate()
        self._load_weights(start)
        model.zero_grad()
        self._build()

    def set_rate(self, rate: float) -> None:
        for group, multiple in zip(self._optimizer.param_groups, self._multiples, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * multiple)
            else:
                group["lr"] = rate * multiple

    def step(self) -> None:
        self._steps += 1
        with self._seeded():
            self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return pack(self._optimizer, self._device) | {STEPS: torch.tensor(self._steps)}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        self._build()  # so that nothing is left of later steps
        unpack(self._optimizer, snapshot, self._device)
        self._steps = int(snapshot[STEPS])

    def _build(self) -> None:
        hyper, self._steps = self._hyper, 0
        betas = {"betas": (hyper.beta1, hyper.beta2)} if "betas" in inspect.signature(self._function).parameters else {}
        with self._seeded():
            built = self._function(weight_groups(self._model, hyper), lr=hyper.lr, **betas)
        if not isinstance(built, torch.optim.Optimizer):
            raise self._refusal(f"returned {type(built).__name__}. Return one torch.optim.Optimizer")
        held = {weight for group in built.param_groups for weight in group["params"]}
        if left := [name for name, weight in self._weights.items() if weight not in held]:
            raise self._refusal(f"leaves out {left[0]}, which would never train. Give it the weights of every group")
        if not all(group.get("lr") is not None for group in built.param_groups):
            raise self._refusal("has a group with no 'lr', so it cannot follow the schedule. Give every group one")
        if callable(getattr(built, "eval", None)):
            raise self._refusal("has an eval() that isoflop never calls, so the wrong weights would be scored")
        self._optimizer = built
        self._multiples = [float(group["lr"]) / hyper.lr for group in built.param_groups]

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Make torch's random draws depend on the step alone, so that they agree after a resume and among ranks."""
        on_gpu = self._device.type == "cuda"
        with torch.random.fork_rng([self._device] if on_gpu else []):
            torch.default_generator.manual_seed(self._steps)
            if on_gpu:
                torch.cuda.manual_seed(self._steps)
            yield

    def _check_resuming(self) -> None:
        self._trial_steps(self._hyper.lr)
        with self._blamed("could not be saved"):
            weights = self._copy_weights()
            state = {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}
        self._trial_steps(self._hyper.lr)
        expected, moved = self._copy_weights(), self._distance(weights)
        self._load_weights(weights)
        with self._blamed("could not be restored"):
            self.restore(state)
        self._trial_steps(self._hyper.lr)
        if self._distance(expected) > GPU_TOLERANCE * moved * (self._device.type == "cuda"):
            raise self._refusal(
                "takes other steps after a checkpoint is restored, so runs could not share a trunk or resume. "
                "Keep its state in self.state or its state_dict(), and draw random numbers from torch's own generator"
            )

    def _check_rate(self) -> None:
        """See that two steps from one start differ where only their rates do."""
        start, ends = self._copy_weights(), []
        for rate in (self._hyper.lr, self._hyper.lr / 2):
            self._load_weights(start)
            self._build()
            self._trial_steps(rate)
            ends.append(self._distance(start))
        if ends[0] == ends[1] > 0:
            raise self._refusal("ignores its groups' 'lr', so it cannot follow the schedule. Read that in every step")

    def _trial_steps(self, rate: float) -> None:
        for _ in range(TRIAL_STEPS):
            with self._seeded():
                for weight in self._weights.values():
                    weight.grad = torch.randn_like(weight) / weight.numel() ** 0.5
            with self._blamed("failed in step()"):
                self.set_rate(rate)
                self.step()

    def _copy_weights(self) -> list[Tensor]:
        return [weight.detach().to("cpu", copy=True) for weight in self._weights.values()]

    def _load_weights(self, copies: list[Tensor]) -> None:
        for weight, copy in zip(self._weights.values(), copies, strict=True):
            weight.detach().copy_(copy)

    def _distance(self, copies: list[Tensor]) -> float:
        pairs = zip(self._weights.values(), copies, strict=True)
        return sum(float(torch.dist(weight.detach().cpu(), copy)) for weight, copy in pairs)

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{KEY}={self._hyper.optimizer.partition('@')[0]} {problem}.")

    @contextmanager
    def _blamed(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the user's code may raise anything
            raise self._refusal(f"{problem}. {type(error).__name__}: {one_line(error)}") from error
