"""The kernels, and the functions that classify and rescale one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._base.types import Kernel
from .._jax.backends import namespace
from .._jax.cache import Keyed
from .._jax.fingerprint import fingerprint

#: XLA cannot vectorise over a short last axis. Up to this length, unrolling is ten times faster.
_UNROLLED = 16
#: ψ's slope at 0.
PSI_SLOPE = 1 / 8


@dataclass(frozen=True)
class Radial(ABC):
    """A kernel ``profile(d / bandwidth)`` of the Euclidean distance ``d``.

    The subclasses' formulas write ``h`` for the bandwidth.

    To write your own, subclass this and define `profile`. It must be positive definite, with
    ``profile(0) == 1``.
    """

    bandwidth: float | None = None

    #: The automatic bandwidth, in standard deviations of the response.
    width: ClassVar[float] = 2.5

    def __post_init__(self) -> None:
        if self.bandwidth is None:
            return
        if jnp.ndim(self.bandwidth) or not 0 < self.bandwidth < math.inf:
            raise ValueError(
                f"bandwidth must be a positive number, or None for automatic; got {self.bandwidth}."
            )
        object.__setattr__(self, "bandwidth", float(self.bandwidth))

    @abstractmethod
    def profile(self, distance: jax.Array) -> jax.Array:
        """The kernel at a distance measured in bandwidths."""

    def _of_square(self, square: jax.Array) -> jax.Array:
        # The square root has no derivative at 0, where two points coincide.
        apart = square > 0
        return self.profile(jnp.where(apart, jnp.sqrt(jnp.where(apart, square, 1.0)), 0.0))

    def __call__(self, x: ArrayLike, y: ArrayLike) -> jax.Array:
        if self.bandwidth is None:
            raise ValueError(f"{type(self).__name__} needs a bandwidth to be evaluated directly.")
        x, y = jnp.atleast_1d(x), jnp.atleast_1d(y)
        if x.shape[-1] != y.shape[-1] or x.shape[-1] > _UNROLLED:
            return self._of_square(jnp.sum(((1.0 * x - y) / self.bandwidth) ** 2, axis=-1))
        gaps = [(1.0 * x[..., k] - y[..., k]) / self.bandwidth for k in range(x.shape[-1])]
        return self._of_square(sum((gap**2 for gap in gaps[1:]), gaps[0] ** 2))


@dataclass(frozen=True)
class Gaussian(Radial):
    """``exp(-d² / 2h²)``. Its automatic bandwidth is 95% efficient on Normal data."""

    width: ClassVar[float] = 1.9

    def profile(self, distance: jax.Array) -> jax.Array:
        return self._of_square(distance**2)

    def _of_square(self, square: jax.Array) -> jax.Array:
        return jnp.exp(-0.5 * square)


@dataclass(frozen=True)
class Laplace(Radial):
    """``exp(-d / h)``, the paper's exponential kernel."""

    def profile(self, distance: jax.Array) -> jax.Array:
        return jnp.exp(-distance)


@dataclass(frozen=True)
class Cauchy(Radial):
    """``1 / (1 + d² / h²)``. Its automatic bandwidth is 3 standard deviations."""

    width: ClassVar[float] = 3.0

    def profile(self, distance: jax.Array) -> jax.Array:
        return self._of_square(distance**2)

    def _of_square(self, square: jax.Array) -> jax.Array:
        return 1 / (1 + square)


@dataclass(frozen=True)
class Matern(Radial):
    """``exp(-r)`` times a polynomial in ``r = √(2 nu) d / h``, for half-integer ``nu``.

    ``nu=0.5`` is `Laplace`, and the kernel tends to `Gaussian` as ``nu`` grows.
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.nu > 0 and self.nu % 1 == 0.5):
            raise ValueError(f"nu must be one of 0.5, 1.5, 2.5, ...; got {self.nu}.")

    def profile(self, distance: jax.Array) -> jax.Array:
        order = int(self.nu)
        r = math.sqrt(2 * self.nu) * distance
        # Each term comes from the last, so neither a factorial nor a power can overflow.
        term = total = jnp.exp(-r)
        for k in range(order):
            term = term * r * (2 * (order - k) / ((2 * order - k) * (k + 1)))
            total = total + term
        return total


@dataclass(frozen=True)
class Warped:
    """``kernel(ψ(x), ψ(y))``, where ``ψ(v) = ½ + (√(v² + 4) - 2) / 2v`` acts on each coordinate.

    ψ maps the real line onto (0, 1) (Alquier and Gerber, section 4).
    """

    kernel: Callable[..., jax.Array]

    def __post_init__(self) -> None:
        check_kernel(self.kernel, "Warped's argument")

    def __call__(self, x: ArrayLike, y: ArrayLike) -> jax.Array:
        return broadcasting(self.kernel)(psi(jnp.atleast_1d(x)), psi(jnp.atleast_1d(y)))


def psi(v: Any) -> Any:
    """Eq. (38), which section 4 misprints, times its conjugate, so that nothing cancels near 0."""
    return 0.5 + 0.5 * v / (namespace(v).hypot(v, 2.0) + 2)


def check_kernel(kernel: object, name: str) -> None:
    if isinstance(kernel, type) or not callable(kernel):
        raise ValueError(
            f"{name} must be a kernel such as kernels.Gaussian(), or a function of two points; "
            f"got {kernel!r}."
        )


def broadcasting(kernel: Kernel) -> Kernel:
    """The kernel as a function of arrays of points, the last axis holding the coordinates."""
    if isinstance(kernel, Radial | Warped):
        return kernel
    return jnp.vectorize(lambda x, y: jnp.reshape(kernel(x, y), ()), signature="(d),(d)->()")


def radial_part(kernel: Kernel) -> Radial | None:
    """The radial kernel inside any warping, if there is one."""
    if isinstance(kernel, Warped):
        return radial_part(kernel.kernel)
    return kernel if isinstance(kernel, Radial) else None


def is_automatic(kernel: Kernel) -> bool:
    radial = radial_part(kernel)
    return radial is not None and radial.bandwidth is None


def with_bandwidth(kernel: Kernel, bandwidth: float) -> Kernel:
    if isinstance(kernel, Warped):
        return Warped(with_bandwidth(kernel.kernel, bandwidth))
    assert isinstance(kernel, Radial)
    kernel = copy.copy(kernel)  # A subclass may have parameters of its own.
    object.__setattr__(kernel, "bandwidth", bandwidth)
    return kernel


def is_exponential(kernel: Kernel) -> bool:
    return type(kernel) is Laplace or (type(kernel) is Matern and kernel.nu == 0.5)


def is_smooth(kernel: Kernel) -> bool:
    """Whether it is known to have no kink. A subclass may have any profile."""
    radial = radial_part(kernel)
    return type(radial) in (Gaussian, Cauchy) or (type(radial) is Matern and radial.nu > 0.5)


def unit_kernel(kernel: Kernel) -> Kernel:
    """The kernel that acts on responses once they are divided by the scaling's scale."""
    if isinstance(kernel, Radial):
        return with_bandwidth(kernel, 1.0)
    return with_bandwidth(kernel, PSI_SLOPE) if is_automatic(kernel) else kernel


def keyed(kernel: Kernel, dims: Iterable[int]) -> Keyed[Kernel]:
    """The kernel as a static argument, for points of these dimensions.

    The user's own may read a global variable or an attribute, so it is known by its trace.
    """
    if type(kernel) in (Gaussian, Laplace, Cauchy, Matern):
        return Keyed(kernel, kernel)
    pairs = [(np.zeros(dim), np.zeros(dim)) for dim in dims]
    classes: tuple = type(kernel), type(radial_part(kernel))  # These choose the closed forms.
    return Keyed(
        kernel, fingerprint(lambda pairs: [kernel(x, y) for x, y in pairs], pairs, identity=classes)
    )
