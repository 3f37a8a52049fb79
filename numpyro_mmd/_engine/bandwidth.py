"""Per-row bandwidths from the model's own spread."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from .. import kernels
from .._interface import Array, Program
from ..kernels import _Kernel
from .rows import Block, Frame, Rows
from .trimming import m_scale


@partial(jax.jit, static_argnums=0)
def _spreads(program: Program, theta: Array, block: Block) -> Any:
    # The key is fixed, so that the bandwidth adds nothing to the difference between two fits.
    laws = program.conditionals(theta, block.inputs)
    centre, scale = zip(*(law.spread(jax.random.key(0)) for law in laws), strict=True)
    residuals = [law.features(y) - c for law, y, c in zip(laws, block.y, centre, strict=True)]
    return Frame(centre, scale), tuple(residuals)


def unit_kernel(kernel: _Kernel) -> _Kernel:
    """The kernel that acts on responses once they are divided by the frame's scale."""
    if isinstance(kernel, kernels.Radial):
        return kernels._with_bandwidth(kernel, 1.0)
    if kernels._is_automatic(kernel):  # It is warped, and ψ has slope 1/8 at 0.
        return kernels._with_bandwidth(kernel, 1 / 8)
    return kernel


def strided(array: np.ndarray) -> np.ndarray:
    """Enough rows for a median."""
    return array[:: len(array) // 20_000 + 1]


@dataclass(frozen=True, eq=False)
class Spread:
    """Each row's centre and spread under the model, and how the data sit against them."""

    frame: Frame
    undefined: np.ndarray  #: rows where the model overflows
    #: By response: the median absolute residual, in spreads, over that of a Normal.
    misfit: list[float]
    exact: bool  #: most rows lie on the fit, to within rounding

    def change_from(self, other: "Spread") -> float:
        """The typical change in a row's spread, and in the misfit, on the log scale."""
        scales = zip(self.frame.scale, other.frame.scale, strict=True)
        changes = [np.median(np.abs(np.log(strided(a) / strided(b)))) for a, b in scales]
        far = np.log(np.maximum(self.misfit, 2) / np.maximum(other.misfit, 2))
        return float(max(*changes, *np.abs(far)))


@dataclass(frozen=True, eq=False)
class Bandwidth:
    program: Program
    rows: Rows
    kernel: _Kernel  #: as the user gave it
    used: int = 0  #: `Space.used`

    @cached_property
    def inflation(self) -> float:
        """A spread fitted to few rows is too small, and too narrow a kernel is inefficient."""
        return 1 + min(self.used / np.count_nonzero(self.rows.data.weights), 1)

    @property
    def automatic(self) -> bool:
        return kernels._is_automatic(self.kernel)

    @cached_property
    def floors(self) -> list[np.ndarray]:
        """The smallest spread of each coordinate that is more than rounding error."""
        floors = []
        for y in self.rows.data.y:
            size = np.abs(strided(y))
            median, mean = np.median(size, axis=0), size.mean(axis=0)
            floors.append(1e-12 * np.where(median > 0, median, np.where(mean > 0, mean, 1)))
        return floors

    def spread(self, theta: np.ndarray) -> Spread:
        data, responses = self.rows.data, self.program.responses
        rows = self.rows.with_cost(128 * max(y.shape[1] for y in data.y))
        frame, residuals = rows.collect(partial(_spreads, self.program, theta))
        undefined, exact = np.zeros(data.size, bool), False
        centres, scales, misfit = [], [], []
        for t, (centre, scale, residual) in enumerate(zip(*frame, residuals, strict=True)):
            finite = np.isfinite(centre + scale).all(axis=1)
            counted = data.weights[: len(scale), t] > 0
            undefined[: len(scale)] |= ~finite & counted
            if not finite.all():
                centre, scale = (np.where(finite[:, None], a, 1.0) for a in (centre, scale))
            floor = self.floors[t] if scale.shape[1] == len(self.floors[t]) else 1e-12
            scale = np.maximum(scale, floor)
            some = strided(np.flatnonzero(counted & finite))
            distance = np.abs(residual[some])
            continuous = responses[t].kind == "continuous" and len(some) > 0
            misfit.append(np.median(distance / scale[some]) / 0.6745 if continuous else 1.0)
            if continuous and self.program.layout.size < len(some) * scale.shape[1]:
                on_fit = (distance <= floor) & (scale[some] <= 1e6 * floor)
                exact |= bool(np.mean(on_fit.all(axis=1)) > 0.5)
            if continuous and not exact and self.used > 0.05 * len(some):
                scale = scale * self._shortfall(distance / scale[some])
            centres.append(centre)
            scales.append(scale)
        return Spread(Frame(tuple(centres), tuple(scales)), undefined, misfit, exact)

    def _shortfall(self, residuals: np.ndarray) -> float:
        """The factor that keeps the spread of a small sample near its residuals' M-scale.

        With few rows per parameter, some majority can be fitted closely by chance, and the
        spread and the kernel would then shrink onto it together.
        """
        scale = np.sqrt(m_scale(residuals[None] ** 2, np.ones(residuals.shape), self.used).item())
        return max(scale * min(4 * self.used / len(residuals), 1) / self.inflation, 1)

    def widened(self, spread: Spread, factors: list[float]) -> Frame:
        """The frame whose bandwidths are so many spreads."""
        # Distances grow with the dimension; this keeps the efficiency about level.
        return spread.frame._replace(scale=tuple(
            scale * (factor * ((scale.shape[1] + 2) / 3) ** 0.25)
            for scale, factor in zip(spread.frame.scale, factors, strict=True)
        ))  # fmt: skip

    def final(self, spread: Spread, widen: float = 1.0) -> Frame:
        """The frame that the estimate is defined by."""
        radial = kernels._radial(self.kernel)
        if radial is not None and radial.bandwidth is None:
            return self.widened(
                spread, [radial.width * self.inflation * widen] * len(spread.misfit)
            )
        scale = self.kernel.bandwidth if isinstance(self.kernel, kernels.Radial) else 1.0
        assert scale is not None
        scale *= widen
        shapes = [centre.shape for centre in spread.frame.centre]
        return Frame(*(tuple(np.broadcast_to(v, shape) for shape in shapes) for v in (0.0, scale)))

    def pilot(self, spread: Spread) -> Frame:
        """About half as wide: less efficient, but outliers hardly widen the spread it finds.

        It is never so narrow that most rows are out of the kernel's reach.
        """
        radial = kernels._radial(self.kernel)
        width = (radial.width if radial else kernels.Gaussian.width) / kernels.Gaussian.width
        return self.widened(spread, [width * max(self.inflation, m / 2) for m in spread.misfit])
