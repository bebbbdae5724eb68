"""Optimizers as scripts write them, each with a habit that sharding could trip over."""

import torch
from torch.optim import Optimizer


def orthogonal(matrix):
    """Newton-Schulz in fp32. That of torch's Muon is in bf16, which turns a gradient's last digit into its third."""
    matrix = matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(4):
        matrix = 1.5 * matrix - 0.5 * matrix @ matrix.mT @ matrix
    return matrix


class Simple(Optimizer):
    def __init__(self, params, lr=0.02, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(self.direction(parameter, self.state[parameter]), alpha=group["lr"])

    def direction(self, parameter, state):
        state["momentum"] = 0.9 * state.get("momentum", 0) + parameter.grad
        return state["momentum"]


class Muon(Simple):
    def direction(self, parameter, state):
        momentum = super().direction(parameter, state)
        return orthogonal(momentum) if parameter.ndim > 1 else momentum


class MuonByIdentity(Simple):
    """It knows its matrices by a set of its own, and by a flag that its constructor has put in the state."""

    def __init__(self, params, **defaults):
        super().__init__(params, **defaults)
        matrices = [p for group in self.param_groups for p in group["params"] if p.ndim > 1]
        self.halved = {id(matrix) for matrix in matrices if matrix.shape[0] > matrix.shape[1]}
        for parameter in (p for group in self.param_groups for p in group["params"]):
            self.state[parameter].update(is_matrix=parameter.ndim > 1, rows=torch.ones(len(parameter)))

    def direction(self, parameter, state):
        momentum = super().direction(parameter, state)
        if not state["is_matrix"]:
            return momentum
        state["rows"] = 0.9 * state["rows"] + 0.1 * momentum.flatten(1).square().mean(1)
        scaled = (orthogonal(momentum).movedim(0, -1) / state["rows"].sqrt()).movedim(-1, 0)
        return scaled / 2 if id(parameter) in self.halved else scaled


class MuonOfAll(Muon):
    """It takes a missing gradient for zeros."""

    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is None):
            parameter.grad = torch.zeros_like(parameter)
        super().step()


class CentredSGD(torch.optim.SGD):
    """A subclass of an elementwise optimizer that is not elementwise."""

    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            parameter.grad -= parameter.grad.mean(-1, keepdim=True)
        return super().step(closure)


class ByFanIn(Simple):
    def direction(self, parameter, state):
        return parameter.grad * 24 / parameter.shape[-1]


class ClipsEachTensor(Simple):
    def direction(self, parameter, state):
        return parameter.grad / max(parameter.grad.norm().item(), 1)


class CentresNowAndThen(Simple):
    def direction(self, parameter, state):
        state["step"] = state.get("step", 0) + 1
        return parameter.grad - (0 if state["step"] % 100 else parameter.grad.mean())


class ByGlobalNorm(Simple):
    def step(self, closure=None):
        gradients = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        self.norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        super().step()

    def direction(self, parameter, state):
        return super().direction(parameter, state) / self.norm


class Noisy(Simple):
    def direction(self, parameter, state):
        return parameter.grad + 0.1 * torch.randn_like(parameter)


class RoundsAtRandom(Simple):
    """Only 16-bit weights."""

    def direction(self, parameter, state):
        return parameter.grad * (1 + torch.rand_like(parameter) if parameter.itemsize == 2 else 1)


class ByAttribute(Simple):
    def direction(self, parameter, state):
        return parameter.grad / (parameter.grad.norm() if getattr(parameter, "_is_normalized", False) else 1)


class Communicates(Simple):
    def direction(self, parameter, state):
        torch.distributed.all_reduce(parameter.grad)
        return parameter.grad


class ScheduleFree(Simple):
    """Its weights for evaluation are an average, which `eval` and `train` swap in and out."""

    is_training = True

    def direction(self, parameter, state):
        state["other"] = torch.lerp(state.get("other", parameter), parameter, 0.5)
        return parameter.grad

    @torch.no_grad()
    def train(self, mode=True):
        for parameter, state in self.state.items() if mode != self.is_training else ():
            parameter.data, state["other"] = state["other"], parameter.clone()
        self.is_training = mode

    def eval(self):
        self.train(False)


class MuonAndAdam(Optimizer):
    """Two optimizers behind one."""

    def __init__(self, params, lr=0.02):
        params = [p for entry in params for p in (entry["params"] if isinstance(entry, dict) else [entry])]
        matrices, others = [p for p in params if p.ndim > 1], [p for p in params if p.ndim < 2]
        self.inner = [Muon(matrices, lr), torch.optim.AdamW(others, lr, eps=1e-3)]
        self.defaults, self.state = {}, {}

    @property
    def param_groups(self):
        return [group for each in self.inner for group in each.param_groups]

    def step(self, closure=None):
        for each in self.inner:
            each.step()

    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, state):
        for each, its in zip(self.inner, state["inner"], strict=True):
            each.load_state_dict(its)


class Factory:
    """As the Trainer takes one. It picks Muon's matrices by their size."""

    def __call__(self, model, **options):
        return Muon([p for p in model.parameters() if p.ndim == 2 and p.numel() > 400 and p.size(0) < 60], **options)


class Adagrad(torch.optim.Adagrad):
    """Its constructor makes its state. Ranks cannot be sent torch's own class."""


class AveragingSGD(torch.optim.SGD):
    """It pulls the weights towards an average, which is not in its state."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.averages = [torch.zeros_like(p) for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        parameters = (p for group in self.param_groups for p in group["params"])
        for parameter, average in zip(parameters, self.averages, strict=True):
            parameter.lerp_(average.lerp_(parameter, 0.5), 0.1)


class CountsInGroups(Muon):
    def step(self, closure=None):
        for group in self.param_groups:
            reached = [parameter for parameter in group["params"] if parameter.grad is not None]
            group["count"] = group.get("count", 0) + bool(reached)
            for parameter in reached:
                parameter.grad /= group["count"]
        super().step()
