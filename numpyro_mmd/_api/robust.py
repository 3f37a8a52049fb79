"""The `robust` decorator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpyro

from .._base.errors import NoObservations
from .._inference.posterior import Posterior
from .._jax.internals import is_traced, outside_any_trace
from .._jax.keys import seeded_key
from .._jax.precision import precise
from .._model.source import undecorated
from .._record import FitRecord
from .calibrated import call_robustly, call_unobserved, code_of, observed_sites
from .mmd import MMD, record_of
from .new_data import with_cleaned_past

#: The data sets whose calibration is kept: enough for training, validation and test sets.
_REMEMBERED = 4


def robust(model: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a NumPyro model robust, as ``@robust`` or ``@robust(**options)``.

    `NUTS` and `SVI` on the result target the MMD posterior. Called without observations, as by
    `Predictive`, it is the original model. It calibrates itself by one `MMD` fit with these
    options, the first time that it sees each data set, and its ``fit`` is ``MMD(...).run``.
    """
    if model is None:
        return functools.partial(robust, **options)
    if not callable(model):
        raise ValueError(f"robust needs a NumPyro model function; got {type(model).__name__}.")
    estimator = MMD(model, **options)
    original: Any = undecorated(model)
    studies: dict[str, FitRecord] = {}

    def calibrated(args: tuple, kwargs: dict[str, Any]) -> Posterior:
        key = code_of(original, (args, kwargs))
        # Samplers call a model while they are tracing it, but the fit needs real numbers.
        with outside_any_trace(), precise():
            if key in studies and not studies[key].has_its_kernel():
                del studies[key]
            if key not in studies:
                if len(studies) == _REMEMBERED:
                    del studies[next(iter(studies))]
                studies[key] = record_of(
                    estimator, seeded_key(0), (args, kwargs), for_sampling=True
                )
            return studies[key].posterior

    @functools.wraps(original)
    def robust_model(*args: Any, **kwargs: Any) -> Any:
        own = observed_sites(original, args, kwargs)
        if not own or numpyro.get_mask() is False:
            for record in studies.values():
                args, kwargs = with_cleaned_past(record, (args, kwargs))
            return call_unobserved(original, own, args, kwargs)
        if is_traced(*jax.tree.leaves((args, kwargs))):
            raise ValueError(
                "@robust calibrates itself on the data, but here they are traced, as under jax.jit "
                "or jit_model_args=True. Run fit = model.fit(rng_key, ...), and use fit.model."
            )
        try:
            posterior = calibrated(args, kwargs)
        except NoObservations:  # Only hyperparameters are observed.
            return call_unobserved(original, own, args, kwargs)
        return call_robustly(posterior, original, own, args, kwargs)

    robust_model.fit = estimator.run  # type: ignore[attr-defined]
    robust_model.undecorated = (robust_model, original)  # type: ignore[attr-defined]
    return robust_model
