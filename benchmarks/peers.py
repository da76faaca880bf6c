"""The same round as people write it without fedens. Each function returns seconds per round."""

import functools
import os
from typing import Any

import numpy as np

from benchmarks.timing import FEWEST_ROUNDS, Laps, seconds_per_round
from benchmarks.workloads import LR, Workload

Weights = dict[str, Any]


def initial_weights(workload: Workload) -> dict[str, np.ndarray]:
    features, dim, width, classes = (
        workload.features,
        workload.dim,
        workload.width,
        workload.classes,
    )
    shapes = {
        "encoder": (features, dim),
        "encoder_bias": (dim,),
        "inner": (dim, width),
        "time": (width,),
        "bias": (width,),
        "outer": (width, dim),
        "head": (dim, classes),
        "head_bias": (classes,),
    }
    rng = np.random.default_rng(0)
    return {n: rng.uniform(-1, 1, s).astype(np.float32) * s[0] ** -0.5 for n, s in shapes.items()}


def logits(weights: Weights, x: Any, relu: Any, solve: Any) -> Any:
    """The model, for any array library. `solve(field, start)` integrates over [0, 1]."""

    def field(t: Any, state: Any) -> Any:
        return (
            relu(state @ weights["inner"] + (t * weights["time"] + weights["bias"]))
            @ weights["outer"]
        )

    end = solve(field, x @ weights["encoder"] + weights["encoder_bias"])
    return end @ weights["head"] + weights["head_bias"]


def jax_round(workload: Workload) -> float:
    """The whole round under one `jit`: the faster of `vmap` and `lax.map` over clients."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    h = 1 / workload.steps

    def rk4(field: Any, state: Any) -> Any:
        for step in range(workload.steps):
            slopes = [field(step * h, state)]
            for fraction in (0.5, 0.5, 1.0):
                slopes.append(field((step + fraction) * h, state + fraction * h * slopes[-1]))
            state += h / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        return state

    def loss(weights: Weights, x: Any, y: Any) -> Any:
        log_probabilities = jax.nn.log_softmax(logits(weights, x, jax.nn.relu, rk4))
        return -jnp.take_along_axis(log_probabilities, y[:, None], axis=1).mean()

    def train(weights: Weights, client: tuple[Any, Any, Any]) -> Weights:
        key, x, y = client

        def descend(weights: Weights, batch: Any) -> tuple[Weights, None]:
            gradient = jax.grad(loss)(weights, x[batch], y[batch])
            return jax.tree.map(lambda w, g: w - LR * g, weights, gradient), None

        order = jax.random.permutation(key, workload.rows)
        return jax.lax.scan(descend, weights, order.reshape(-1, workload.batch))[0]

    def time_with(over_clients: Any) -> float:
        @jax.jit
        def advance(weights: Weights, key: Any, x: Any, y: Any) -> tuple[Weights, Any]:
            keys = jax.random.split(key, workload.clients + 1)
            trained = over_clients(functools.partial(train, weights), (keys[1:], x, y))
            return jax.tree.map(lambda stack: stack.mean(axis=0), trained), keys[0]

        data = jax.device_put(workload.data())
        state = [jax.device_put(initial_weights(workload)), jax.random.key(0)]

        def one_round() -> None:
            state[:] = jax.block_until_ready(advance(*state, *data))

        return seconds_per_round(one_round)

    return min(time_with(lambda f, clients: jax.vmap(f)(clients)), time_with(jax.lax.map))


def train_with_torchdiffeq(
    workload: Workload, start: Weights, x: Any, y: Any, tolerances: dict[str, float] | None = None
) -> Weights:
    """By RK4, or with `tolerances` by dopri5."""
    import torch
    from torchdiffeq import odeint

    grid = torch.linspace(0, 1, 2 if tolerances else workload.steps + 1)
    solver = tolerances or {"method": "rk4"}
    weights = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimiser = torch.optim.SGD(weights.values(), lr=LR)
    for batch in torch.randperm(workload.rows).split(workload.batch):
        outputs = logits(
            weights, x[batch], torch.relu, lambda f, z: odeint(f, z, grid, **solver)[-1]
        )
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(outputs, y[batch]).backward()
        optimiser.step()
    return {name: value.detach() for name, value in weights.items()}


def torchdiffeq_round(workload: Workload, tolerances: dict[str, float] | None = None) -> float:
    """One client after another."""
    import torch

    clients = list(zip(*map(torch.from_numpy, workload.data()), strict=True))
    weights = {name: torch.from_numpy(value) for name, value in initial_weights(workload).items()}

    def one_round() -> None:
        trained = [train_with_torchdiffeq(workload, weights, x, y, tolerances) for x, y in clients]
        weights.update({n: torch.stack([own[n] for own in trained]).mean(dim=0) for n in weights})

    return seconds_per_round(one_round)


def flower_round(workload: Workload) -> float:
    """Flower's simulation runtime and its own FedAvg, with a node for each client."""
    import torch
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    os.dup2(2, 1)  # Ray prints to standard output, where the table goes
    clients, server, laps = ClientApp(), ServerApp(), Laps()

    @clients.train()
    def train(message: Message, context: Any) -> Message:
        x, y = map(torch.from_numpy, workload.client_data(context.node_config["partition-id"]))
        trained = train_with_torchdiffeq(
            workload, message.content["arrays"].to_torch_state_dict(), x, y
        )
        content = {
            "arrays": ArrayRecord(trained),
            "metrics": MetricRecord({"num-examples": len(y)}),
        }
        return Message(RecordDict(content), reply_to=message)

    def after_round(round_number: int, _: ArrayRecord) -> None:
        if round_number:
            laps()

    @server.main()
    def serve(grid: Any, _: Any) -> None:
        start = {name: torch.from_numpy(value) for name, value in initial_weights(workload).items()}
        everyone = {"min_train_nodes": workload.clients, "min_available_nodes": workload.clients}
        FedAvg(fraction_evaluate=0, **everyone).start(
            grid, ArrayRecord(start), num_rounds=FEWEST_ROUNDS + 1, evaluate_fn=after_round
        )

    one_core = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    run_simulation(server, clients, workload.clients, backend_config=one_core)
    return laps.median()


def sgemm_flops() -> float:
    """This machine's rate for one large float32 product: the better of NumPy's and torch's."""
    import torch

    size = 2048
    array = np.random.default_rng(0).standard_normal((size, size), dtype=np.float32)
    seconds = [seconds_per_round(lambda m=m: m @ m) for m in (array, torch.from_numpy(array))]
    return 2 * size**3 / min(seconds)
