"""Robust linear models with scikit-learn's interface. That package is an optional dependency."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ._api.mmd import MMD
from ._jax.keys import seeded_key
from ._model.formula.families import FAMILIES, LINKS, law_of
from ._objective.options import check_choice

__all__ = ["MMDClassifier", "MMDRegressor"]

_NUMERIC = ("normal", "poisson", "negative_binomial", "gamma", "beta")


@dataclass(frozen=True)
class _Linear:
    """``precisions`` are those of a Normal prior on the slopes."""

    family: str
    num_predictors: int
    has_intercept: bool

    def __call__(self, X: Any, y: Any = None, precisions: Any = None) -> None:
        shape = (X.shape[1], self.num_predictors)
        if precisions is None:
            slopes = numpyro.param("coef", jnp.zeros(shape))
        else:
            prior = dist.Normal(0, precisions.T**-0.5).expand(shape)
            slopes = numpyro.sample("coef", prior.to_event(2))
        eta = X @ slopes
        if self.has_intercept:
            eta = eta + numpyro.param("intercept", jnp.zeros(self.num_predictors))
        if self.num_predictors > 1:
            response = dist.Categorical(logits=jnp.pad(eta, [(0, 0), (1, 0)]))
        else:
            family, positive = FAMILIES[self.family], dist.constraints.positive
            own = [numpyro.param(name, 1.0, constraint=positive) for name in family.parameters]
            response = law_of(self.family, family.links[0], eta[:, 0], own)
        numpyro.sample("y", response, obs=y)


class _Estimator(BaseEstimator):
    fit_intercept: bool
    screening: Any
    contamination: Any
    adaptive: bool

    def _fit(self, family: str, count: int, X: np.ndarray, *more: Any) -> tuple[np.ndarray, ...]:
        """The slopes (count, p) and the intercepts."""
        options = {name: getattr(self, name) for name in ("screening", "contamination", "adaptive")}
        model = _Linear(family, count, bool(self.fit_intercept))
        self.fit_ = MMD(model, progress_bar=False, **options).run(seeded_key(0), X, *more)
        self.outliers_ = np.array(self.fit_.outliers)
        params = self.fit_.params
        return np.array(params["coef"]).T, np.array(params.get("intercept", np.zeros(count)))

    def _predictor(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=float) @ self.coef_.T + self.intercept_


class MMDRegressor(RegressorMixin, _Estimator):
    """A robust linear or generalised linear regression.

    Args:
        family: ``"normal"``, ``"poisson"``, ``"negative_binomial"``, ``"gamma"`` or ``"beta"``,
            under the default link of `regress`.
        fit_intercept: Whether the predictor has one.
        screening: As for `MMD`.
        contamination: As for `MMD`.
        adaptive: As for `MMD`.

    After ``fit`` it has ``coef_``, ``intercept_``, ``link_``, ``outliers_``, and the whole `Fit` as
    ``fit_``.
    """

    def __init__(
        self,
        family: str = "normal",
        *,
        fit_intercept: bool = True,
        screening: str = "auto",
        contamination: float | str = "auto",
        adaptive: bool = True,
    ) -> None:
        self.family, self.fit_intercept = family, fit_intercept
        self.screening, self.contamination, self.adaptive = screening, contamination, adaptive

    def fit(self, X: Any, y: Any) -> "MMDRegressor":
        check_choice("family", self.family, _NUMERIC)
        X, y = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=2)
        (self.coef_,), (self.intercept_,) = self._fit(self.family, 1, X, y.astype(float))
        self.link_ = FAMILIES[self.family].links[0]
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "normal"
        return tags

    def predict(self, X: Any) -> np.ndarray:
        """The mean of the response."""
        eta = self._predictor(X)
        return LINKS[self.link_].inverse(eta)


class MMDClassifier(ClassifierMixin, _Estimator):
    """A robust logistic regression, which is multinomial for more than two classes.

    Args:
        prior_scale: The standard deviation of a Normal prior on each slope, in log-odds for one
            standard deviation of its column. It keeps separated classes finite. None for no prior.
        fit_intercept: Whether the predictor has one.
        screening: As for `MMD`.
        contamination: As for `MMD`.
        adaptive: As for `MMD`.

    Its attributes are the regressor's, and ``classes_``. The first class is the reference.
    """

    def __init__(
        self,
        prior_scale: float | None = 5.0,
        *,
        fit_intercept: bool = True,
        screening: str = "auto",
        contamination: float | str = "auto",
        adaptive: bool = True,
    ) -> None:
        self.prior_scale, self.fit_intercept = prior_scale, fit_intercept
        self.screening, self.contamination, self.adaptive = screening, contamination, adaptive

    def fit(self, X: Any, y: Any) -> "MMDClassifier":
        if not (self.prior_scale is None or self.prior_scale > 0):
            raise ValueError(f"prior_scale must be positive or None; got {self.prior_scale!r}.")
        X, y = validate_data(self, X, y, dtype=float, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if (count := len(self.classes_) - 1) == 0:
            raise ValueError(f"y has only one class, {self.classes_[0]}.")
        variances = np.where(np.ptp(X, axis=0) > 0, X.var(axis=0), 1)[None]
        precisions = None if self.prior_scale is None else variances / self.prior_scale**2
        found = self._fit("logistic", count, X, codes, precisions)
        self.coef_, self.intercept_ = (
            np.insert(a, 0, 0, axis=0) if count > 1 else a for a in found
        )
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds against the first class."""
        eta = self._predictor(X)
        return eta[:, 0] if len(self.classes_) == 2 else eta

    def predict_proba(self, X: Any) -> np.ndarray:
        eta = self._predictor(X)
        return special.softmax(np.pad(eta, [(0, 0), (int(len(self.classes_) == 2), 0)]), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
