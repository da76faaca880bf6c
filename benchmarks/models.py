"""Other models and solvers, beside the loop over clients that one would write in plain torch."""

import copy
from dataclasses import replace
from typing import Any

from benchmarks.ours import fedens_round
from benchmarks.peers import torchdiffeq_round
from benchmarks.timing import alone, print_header, print_row, seconds_per_round
from benchmarks.workloads import LR, WORKLOADS, Workload

IMAGE = (1, 28, 28)
DEVICE = WORKLOADS["device"]
FEW = replace(DEVICE, clients=10)


def plain_module(name: str) -> Any:
    from benchmarks.modules import MODULES  # which imports torch, so only in a contender's process

    return MODULES[name]()


def loop_round(workload: Workload, name: str) -> float:
    import torch

    model = plain_module(name)
    local = copy.deepcopy(model)
    optimiser = torch.optim.SGD(local.parameters(), lr=LR)
    xs, ys = map(torch.from_numpy, workload.data())

    def one_round() -> None:
        total = {key: torch.zeros(value.shape) for key, value in model.state_dict().items()}
        for x, y in zip(xs.unflatten(2, IMAGE), ys, strict=True):
            local.load_state_dict(model.state_dict())
            for batch in torch.randperm(len(y)).split(workload.batch):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(local(x[batch]), y[batch]).backward()
                optimiser.step()
            for key, value in local.state_dict().items():
                total[key].add_(value, alpha=1 / workload.clients)
        model.load_state_dict(total)

    return seconds_per_round(one_round)


def our_round(workload: Workload, name: str, given: bool) -> float:
    return fedens_round(workload, {"model": plain_module(name) if given else name}, shape=IMAGE)


def main() -> None:
    print_header("model", "clients", "fedens, ms", "plain torch, ms", "ratio")

    def report(label: str, workload: Workload, ours: float, plain: float) -> None:
        times = (f"{seconds * 1e3:,.0f}" for seconds in (ours, plain))
        print_row(label, workload.clients, *times, f"{plain / ours:.1f}")

    for label, workload, name, given in (
        ("`mlp`", DEVICE, "mlp", False),
        ("`cnn`", DEVICE, "cnn", False),
        ("your own MLP, 64 wide", DEVICE, "mlp", True),
        ("your own MLP, 512 wide", FEW, "wide", True),
        ("your own MLP, 512 wide", replace(DEVICE, clients=3), "wide", True),
        ("your own MLP, 8,192 wide", replace(DEVICE, clients=4), "very wide", True),
        ("your own LeNet", FEW, "cnn", True),
        ("your own ResNet, with BatchNorm", FEW, "resnet", True),
        ("your own embedding and LSTM", FEW, "lstm", True),
    ):
        ours = alone(our_round, workload, name, given)
        report(label, workload, ours, alone(loop_round, workload, name))
    solver = {"rtol": 1e-3, "atol": 1e-4}
    settings = {"model": {"solver": "dopri5", **solver}}
    ours, plain = alone(fedens_round, FEW, settings), alone(torchdiffeq_round, FEW, solver)
    report("`sanode` with `dopri5`", FEW, ours, plain)


if __name__ == "__main__":
    main()
