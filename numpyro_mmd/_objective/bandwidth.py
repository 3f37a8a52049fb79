"""Per-row bandwidths from the model's own spread."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from .._base.types import Kernel
from .._core.data import Block, KernelScaling
from .._core.program import SPREAD_DRAWS, Laws
from .._kernels.kernels import Gaussian, Radial, is_automatic, radial_part
from .._numerics.trimming import m_scale
from .._rows.laws import Task
from .problem import Problem
from .tuning import FEW_ROWS

#: A spread below this share of the response's size is rounding error.
_ROUNDING = 1e-12
#: A fit is exact if most residuals are rounding error, and its spread is within this factor of it.
_NEARLY_ROUNDING = 1e6
#: With this many rows for each coefficient, the M-scale holds the spread up in full.
_VERY_FEW_ROWS = 4
#: The pilot's kernel reaches rows up to this many bandwidths away; a worse misfit widens it.
_REACH = 2
_NORMAL_MEDIAN = stats.norm.ppf(0.75)

#: A factor on the bandwidth: one for all responses, or one for each.
Factor = float | np.ndarray


def _spreads(program: Laws, theta: Any, block: Block) -> Any:
    # The key is fixed, so that the bandwidth adds nothing to the difference between two fits.
    laws = program.conditionals(theta, block.inputs)
    centre, scale = zip(*(law.spread(law.key(0)) for law in laws), strict=True)
    residuals = [law.features(y) - c for law, y, c in zip(laws, block.y, centre, strict=True)]
    return KernelScaling(centre, scale), tuple(residuals)


@dataclass(frozen=True, eq=False)
class RowScales:
    """Each row's centre and spread under the model, and how the data sit against them."""

    theta: np.ndarray  #: at which they were found
    scaling: KernelScaling
    typical: list[np.ndarray]  #: by response: the spreads of some typical rows
    undefined: np.ndarray  #: rows where the model overflows
    #: By response: the median absolute residual, in spreads, over that of a Normal.
    misfit: list[float]
    exact: bool  #: most rows lie on the fit, to within rounding

    def change_from(self, other: "RowScales") -> float:
        """The typical change in a row's spread, and in the misfit, on the log scale."""
        scales = zip(self.typical, other.typical, strict=True)
        changes = [np.median(np.abs(np.log(a / b))) for a, b in scales]
        far = np.log(np.maximum(self.misfit, _REACH) / np.maximum(other.misfit, _REACH))
        return float(max(*changes, *np.abs(far)))


def _inflation(problem: Problem) -> float:
    """A spread fitted to few rows is too small, and too narrow a kernel is inefficient."""
    return 1 + min(problem.num_coefficients / problem.data.num_observations, 1)


def _floor(y: np.ndarray) -> np.ndarray:
    """The smallest spread of each coordinate that is more than rounding error."""
    median, mean = np.median(np.abs(y), axis=0), np.abs(y).mean(axis=0)
    return _ROUNDING * np.where(median > 0, median, np.where(mean > 0, mean, 1))


def _shortfall(problem: Problem, residuals: np.ndarray) -> float:
    """The factor that keeps the spread of a small sample near its residuals' M-scale.

    With few rows per parameter, some majority can be fitted closely by chance, and the
    spread and the kernel would then shrink onto it together.
    """
    used = problem.num_coefficients
    if len(residuals) >= FEW_ROWS * used:
        return 1.0
    scale = np.sqrt(m_scale(residuals[None] ** 2, np.ones(residuals.shape), used).item())
    return max(scale * min(_VERY_FEW_ROWS * used / len(residuals), 1) / _inflation(problem), 1)


def row_scales(problem: Problem, theta: np.ndarray) -> RowScales:
    data, cost = problem.data, SPREAD_DRAWS * max(y.shape[1] for y in problem.data.y)
    cost = 1 if problem.laws.on_host else cost  # There, rows share their nodes.
    scaling, residuals = problem.laws.collect(Task(_spreads, (), cost), theta)
    undefined, exact = np.zeros(data.num_rows, bool), False
    centres, scales, misfit = [], [], []
    for t, (centre, scale, residual) in enumerate(zip(*scaling[:2], residuals, strict=True)):
        centre, scale = centre[: len(data.y[t])], scale[: len(data.y[t])]
        finite = np.isfinite(centre + scale).all(axis=1)
        undefined[: len(scale)] |= ~finite & data.active[: len(scale), t]
        if not finite.all():
            centre, scale = (np.where(finite[:, None], a, 1.0) for a in (centre, scale))
        on_circle = scale.shape[1] != data.y[t].shape[1]
        floor = _ROUNDING if on_circle else _floor(data.y[t][data.typical[t]])
        scale = np.maximum(scale, floor)
        some = data.typical[t][finite[data.typical[t]]]
        distance = np.abs(residual[some])
        continuous = problem.program.responses[t].kind == "continuous" and len(some) > 0
        misfit.append(np.median(distance / scale[some]) / _NORMAL_MEDIAN if continuous else 1.0)
        if continuous and problem.size < len(some) * scale.shape[1]:
            on_fit = (distance <= floor) & (scale[some] <= _NEARLY_ROUNDING * floor)
            exact |= bool(np.mean(on_fit.all(axis=1)) > 0.5)
        if continuous and not exact:
            scale = scale * _shortfall(problem, distance / scale[some])
        centres.append(centre)
        scales.append(scale)
    typical = [scale[some] for scale, some in zip(scales, data.typical, strict=True)]
    return RowScales(
        theta,
        KernelScaling(tuple(centres), tuple(scales)),
        typical,
        undefined,
        misfit,
        exact,
    )


def scaling_at(kernel: Kernel, scales: RowScales, factors: np.ndarray) -> KernelScaling:
    """Under ``factors`` (T,) times the kernel's own bandwidth, or else its default one."""
    radial = radial_part(kernel)
    if radial is None or radial.bandwidth is not None:
        scale = factors[0] * ((kernel.bandwidth or 1.0) if isinstance(kernel, Radial) else 1.0)
        shapes = [centre.shape for centre in scales.scaling.centre]
        centre, same = (tuple(np.broadcast_to(v, shape) for shape in shapes) for v in (0.0, scale))
        return KernelScaling(centre, same)
    # Distances grow with the dimension d. The factor ((d + 2) / 3)^¼ keeps the efficiency level.
    return scales.scaling._replace(scale=tuple(
        scale * (radial.width * factor * ((scale.shape[1] + 2) / 3) ** 0.25)
        for scale, factor in zip(scales.scaling.scale, factors, strict=True)
    ))  # fmt: skip


def final_factors(problem: Problem, kernel: Kernel, widen: Factor = 1.0) -> np.ndarray:
    """Those that define the estimate: ``widen``, and the allowance for a small sample."""
    inflation = _inflation(problem) if is_automatic(kernel) else 1.0
    return inflation * np.broadcast_to(widen, len(problem.data.y))


def pilot_factors(problem: Problem, scales: RowScales, width: float) -> np.ndarray:
    """For a Gaussian's ``width`` in spreads, but never so narrow as to miss most of the rows."""
    reach = np.maximum(_inflation(problem), np.array(scales.misfit) / _REACH)
    return width / Gaussian.width * reach


def final_scaling(problem: Problem, kernel: Kernel, scales: RowScales) -> KernelScaling:
    return scaling_at(kernel, scales, final_factors(problem, kernel))
