"""The options of a fit, checked before any work is done."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import optax

from .._base.types import Kernel
from .._kernels.kernels import check_kernel, is_automatic


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """See `MMD`."""

    estimator: Literal["tilde", "hat"]
    kernel: Kernel
    covariate_kernel: Kernel | None
    covariates: Sequence[str] | None
    num_heavy_pairs: int | None
    num_sampled_pairs: int | None
    contamination: float | Literal["auto"]
    gradient: Literal["auto", "exact", "pathwise", "score", "difference"]
    use_priors: bool
    marginalize: Collection[str] | None
    init_params: Mapping[str, Any] | None
    optim: Any
    batch_size: int | None
    max_steps: int | None
    progress_bar: bool
    adaptive: bool
    weighting: Literal["frequency", "sampling"] = "frequency"
    screening: Literal["auto", "eager", "off"] = "auto"

    @property
    def adapts(self) -> bool:
        """A kernel that is given with its bandwidth defines the objective in full."""
        return self.adaptive and is_automatic(self.kernel)

    def __post_init__(self) -> None:
        if not isinstance(self.adaptive, bool | np.bool_):
            raise ValueError(f"adaptive must be True or False; got {self.adaptive!r}.")
        check_choice("weighting", self.weighting, ("frequency", "sampling"))
        check_choice("screening", self.screening, ("auto", "eager", "off"))
        check_choice("estimator", self.estimator, ("tilde", "hat"))
        check_choice(
            "gradient", self.gradient, ("auto", "exact", "pathwise", "score", "difference")
        )
        check_kernel(self.kernel, "kernel")
        if self.covariate_kernel is not None:
            check_kernel(self.covariate_kernel, "covariate_kernel")
        share = self.contamination
        if isinstance(share, str):
            valid = share == "auto"
        else:
            valid = hasattr(share, "__float__") and 0 <= share < 1
        if not valid:
            raise ValueError(f'contamination must be "auto" or a number in [0, 1); got {share!r}.')
        for name in ("num_heavy_pairs", "num_sampled_pairs", "batch_size", "max_steps"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least=0 if name == "num_heavy_pairs" else 1)
        for name in ("covariate_kernel", "covariates", "num_heavy_pairs", "num_sampled_pairs"):
            if self.estimator != "hat" and getattr(self, name) is not None:
                raise ValueError(f'{name} applies only to estimator="hat".')
        if not isinstance(self.init_params, Mapping | None):
            raise ValueError("init_params must be a dict from site names to values.")
        known = isinstance(self.optim, optax.GradientTransformation | None)
        if not (known or hasattr(self.optim, "eval_and_update")) or isinstance(self.optim, type):
            raise ValueError(f"optim must be a NumPyro or Optax optimiser; got {self.optim!r}.")
