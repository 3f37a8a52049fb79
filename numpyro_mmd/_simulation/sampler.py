"""A program's draws on the host. A seed gives the same random numbers at every theta."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from .._base.types import Array, Inputs
from .._core.program import Program
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.keys import seeded_key
from .._objective.problem import Problem

#: Draws of every row come in batches of this many, half for each of two independent estimates.
BATCH = 8
#: A path is followed for this share of a step, which single precision still resolves.
_ALONG_A_PATH = 0.05


def _batch(program: Program, theta: Array, inputs: Inputs, seed: int) -> jax.Array:
    law = program.conditionals(theta, inputs)[0]
    return jax.lax.map(law.sample, jax.random.split(seeded_key(seed), BATCH))


_draws = compiled()(_batch)


@compiled()
def _paths(program: Program, theta: Array, step: Array, inputs: Inputs, seed: int) -> Any:
    return jax.jvp(lambda theta: _batch(program, theta, inputs, seed), (theta,), (step,))


@dataclass(eq=False)
class Sampler:
    problem: Problem
    rng: np.random.Generator
    bar: tqdm
    calls: int = 0

    @cached_property
    def _inputs(self) -> Inputs:
        return jax.device_put(self.problem.batches.whole(fetch(self.problem.data.inputs)))

    def seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**31, size=count).tolist()

    def _count(self) -> None:
        self.calls += BATCH
        self.bar.update(BATCH)

    def batch(self, theta: np.ndarray, seed: int) -> np.ndarray:
        """(BATCH, n, d)."""
        self._count()
        program, space = self.problem.program, self.problem.space
        if program.on_host is None:
            return fetch(_draws(program, theta, self._inputs, seed))
        params = space.layout.unravel(space.constrained(theta))
        draws = [program.on_host(params, (seed, k)) for k in range(BATCH)]
        return np.reshape(draws, (BATCH, *self.problem.data.y[0].shape))

    def draws(self, theta: np.ndarray, seeds: list[int]) -> np.ndarray:
        return np.concatenate([self.batch(theta, seed) for seed in seeds])

    def ends(
        self, theta: np.ndarray, step: np.ndarray, seed: int, *, pathwise: bool
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Batches on either side of ``theta``, and the share of the step at which they lie."""
        if not pathwise:
            return self.batch(theta + step, seed), self.batch(theta - step, seed), 1.0
        self._count()
        at, slopes = fetch(_paths(self.problem.program, theta, step, self._inputs, seed))
        return at + _ALONG_A_PATH * slopes, at - _ALONG_A_PATH * slopes, _ALONG_A_PATH


def reference_draw_of(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """One draw of each row, which is the same for as long as the sampler is."""
    return Sampler(problem, np.random.default_rng(0), tqdm(disable=True)).batch(theta, 0)[0]
