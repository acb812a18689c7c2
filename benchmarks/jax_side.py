"""JAX's contender: the whole step is one jitted function, to which its state is donated."""

import os
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import jax_networks
from benchmarks.timing import Contender, Machine
from benchmarks.workloads import LEARNING_RATE, Workload

Arrays = dict[str, Array]
State = tuple[Arrays, Arrays, dict[str, tuple[Array, ...]], Array]
"""Weights, running statistics, the optimizer's slots, and the number of steps taken."""


def sgd(count: Array, weight: Array, gradient: Array, velocity: Array, *, momentum: float) -> tuple[Array, ...]:
    velocity = momentum * velocity + gradient
    return weight - LEARNING_RATE * velocity, velocity


def adam(
    count: Array, weight: Array, gradient: Array, mean: Array, square: Array, *, decay: float
) -> tuple[Array, ...]:
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
    rate, correction = LEARNING_RATE / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count)
    return weight * (1 - LEARNING_RATE * decay) - rate * mean / (jnp.sqrt(square) * correction + 1e-8), mean, square


OPTIMIZERS = {"SGD": (sgd, 1), "Adam": (partial(adam, decay=0), 2), "AdamW": (partial(adam, decay=0.01), 2)}
"""Each one's rule, with PyTorch's defaults, and its number of slots."""


def take_step(workload: Workload, state: State, x: Array, y: Array) -> tuple[State, Array]:
    weights, statistics, slots, count = state

    def loss_of(weights: Arrays) -> tuple[Array, Arrays]:
        scope = jax_networks.Scope(weights | statistics)
        logits = getattr(jax_networks, workload.network)(scope, x, **workload.settings)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(), scope.statistics

    (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
    rule = partial(OPTIMIZERS[workload.optimizer][0], count + 1, **workload.optimizer_settings)
    new = {name: rule(weight, gradients[name], *slots[name]) for name, weight in weights.items()}
    weights, slots = ({name: values[part] for name, values in new.items()} for part in (0, slice(1, None)))
    return (weights, statistics, slots, count + 1), loss


class Training(Contender):
    def __init__(self, workload: Workload, machine: Machine, weights: Mapping[str, np.ndarray]) -> None:
        # XLA starts a thread for each core that the process may use, and has no setting for that.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: machine.threads])
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # Handing a step to another thread only costs time.
        arrays = {name: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T for name, x in weights.items()}
        statistics = {name: x for name, x in arrays.items() if ".running_" in name}
        trained = {name: x for name, x in arrays.items() if name not in statistics}
        slots = {name: (np.zeros_like(x),) * OPTIMIZERS[workload.optimizer][1] for name, x in trained.items()}
        self._state = jax.tree.map(jnp.array, (trained, statistics, slots, np.float32(0)))
        x, y = workload.data().values()
        self._inputs = jnp.array(np.moveaxis(x, 1, -1) if x.ndim == 4 else x), jnp.array(y)
        self._step = jax.jit(partial(take_step, workload), donate_argnums=0)

    def step(self) -> Array:
        self._state, loss = self._step(self._state, *self._inputs)
        return loss.block_until_ready()

    def losses(self, steps: int) -> list[float]:
        return [float(self.step()) for _ in range(steps)]
