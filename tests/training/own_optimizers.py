"""Optimizers as a user might write them, sound and unsound."""

import collections
import random

import torch


def adamw(groups, lr, betas):
    return torch.optim.AdamW(groups, lr, betas)


def two_rates(groups, lr):
    return torch.optim.SGD([group | {"lr": lr * (3 if group["hidden"] else 1), "weight_decay": 0} for group in groups])


class Awkward(torch.optim.Optimizer):
    """Its state is made late, in Python numbers, bf16, a transposed tensor and an attribute. It draws noise too."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr, "dtype": torch.bfloat16, "rule": torch.tanh})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + 1
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(step=0, kind="sign", mean=torch.zeros_like(weight, dtype=group["dtype"]))
                state["step"] += 1
                state["mean"].lerp_(weight.grad.to(group["dtype"]), 0.1)
                update = group["rule"](1e3 * state["mean"].float()) + torch.randn_like(weight) / self.calls
                if group["hidden"] and state["step"] > 10 and state["kind"] == "sign":
                    update = state.setdefault("basis", [(torch.eye(len(weight)) + 0.01).T])[0] @ update
                weight.sub_(update, alpha=group["lr"] * (1 + 1 / state["step"] + 1 / group["seen"]))


class Pair(torch.optim.Optimizer):
    """Two optimizers behind one, with a state_dict of its own."""

    def __init__(self, groups, lr):
        self.parts = [torch.optim.SGD(groups[:1], lr, momentum=0.9), torch.optim.Adam(groups[1:], lr)]

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, saved):
        for part, state in zip(self.parts, saved["parts"], strict=True):
            part.load_state_dict(state)


def a_list(groups, lr):
    return [torch.optim.SGD(groups, lr)]


def no_rate(groups):
    return torch.optim.SGD(groups)


def hidden_only(groups, lr):
    return torch.optim.SGD(groups[:1], lr)


def needs_a_closure(groups, lr):
    return torch.optim.LBFGS([weight for group in groups for weight in group["params"]], lr)


class FixedRate(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"]
        super().step()


class HiddenState(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] *= random.random()
        super().step()


class Unstorable(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["recent"] = collections.deque()
        super().step()


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        pass
