"""Tabulating a sampler: roughly, at several bandwidths, and then closely at the fit."""

from typing import NamedTuple

import jax
import numpy as np

from .emulator import Table
from .features import spread_of
from .linear import Linear, Moves, Newton, linearise
from .sampler import BATCH, Sampler, reference_draw_of
from .search import Point

#: The calls of the sampler that a fit aims to stay within, for each theta that it visits at once.
_BUDGET = 880
#: The batches behind a window, a rough table and, at the fewest, a close one. The last add 0.8% to
#: a variance.
_WINDOW_BATCHES, _ROUGH_BATCHES, _TABLE_BATCHES = 8, 4, 16
#: More are drawn, within the budget, until the slopes' noise adds less than this to a variance.
_NOISE_AIM = 0.02
#: A table is begun again if the fit seems to lie more standard errors than this from it.
_NEAR_SE = 0.7
#: In steps: as far as the law is about linear.
LONGEST_MOVE = 2.0


class Rough(NamedTuple):
    """Tables for several widths of the kernel, all from the same draws."""

    widths: tuple[float, ...]
    tables: list[Table]
    linears: list[Linear]
    moves: Moves

    def nearest(self, width: float) -> Table:
        return self.tables[int(np.argmin(np.abs(np.log(np.array(self.widths) / width))))]


def _refreshed(sampler: Sampler, point: Point) -> Point:
    return point._replace(draws=sampler.draws(point.theta, sampler.seeds(_WINDOW_BATCHES)))


def rough(sampler: Sampler, point: Point, widths: tuple[float, ...], *, pathwise: bool) -> Rough:
    """Both halves get the mean of their slopes. Its noise then keeps the loss convex."""
    theta, steps, draws = _refreshed(sampler, point)
    spread, seeds = spread_of(draws, sampler.problem.data.y[0]), sampler.seeds(_ROUGH_BATCHES)
    windows = [spread.widened(width) for width in widths]
    linears, moves = linearise(
        sampler, theta, steps.matrix, seeds, spread, windows, pathwise=pathwise
    )
    tables = [
        Table.of(
            theta,
            steps.matrix,
            window,
            one._replace(first=(one.first + one.first[::-1]) / 2),
            moves,
        )
        for window, one in zip(windows, linears, strict=True)
    ]
    return Rough(widths, tables, linears, moves)


def moved(point: Point, move: np.ndarray) -> Point:
    """``move`` is in steps."""
    move = move / max(np.linalg.norm(move) / LONGEST_MOVE, 1)
    return point._replace(theta=point.theta + point.steps.matrix @ move)


def close(
    sampler: Sampler, point: Point, width: float, share: float, kind: str, tries_left: int = 2
) -> Table:
    """The first draws show whether the point is near enough to the fit to be worth the rest."""
    problem, (theta, steps, draws) = sampler.problem, _refreshed(sampler, point)
    spread = spread_of(np.concatenate([draws, point.draws]), problem.data.y[0])
    window, visits = spread.widened(width), 2 * problem.size + 1

    def drawn(count: int) -> tuple:
        given = (theta, steps.matrix, sampler.seeds(count), spread, [window])
        (linear,), moves = linearise(sampler, *given, pathwise=kind == "pathwise")
        return linear, moves

    found = drawn(_TABLE_BATCHES)
    newton = Newton.of(found[0], problem, theta, steps.matrix, share)
    wanted = _TABLE_BATCHES * ((1 / max(newton.least_signal, _NOISE_AIM) - 1) / _NOISE_AIM - 1)
    more = int(min(wanted, (_BUDGET - sampler.calls / visits) / BATCH))
    move = -np.linalg.solve(newton.denoised, newton.gradient)
    affordable = _BUDGET - sampler.calls / visits > 2 * BATCH * _TABLE_BATCHES
    # The slopes' noise is in the gradient too, so the gradient's variance is the noisy Hessian.
    statistic = newton.gradient @ np.linalg.pinv(newton.noisy) @ newton.gradient
    if tries_left and affordable and statistic > _NEAR_SE**2 * problem.size:
        return close(sampler, moved(point, move), width, share, kind, tries_left - 1)
    if more > 0:
        part = more / (more + _TABLE_BATCHES)
        found = jax.tree.map(lambda a, b: a + part * (b - a), found, drawn(more))
    table = Table.of(theta, steps.matrix, window, *found)
    return table._replace(reference_draw=reference_draw_of(problem, theta))
