import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor, LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import check_estimator

from numpyro_mmd.sklearn import MMDClassifier, MMDRegressor


@pytest.mark.filterwarnings("ignore")  # Its data are tiny, separated or constant.
@pytest.mark.parametrize("estimator", [MMDRegressor, MMDClassifier])
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator(), on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert len(results) > 45 and not failed


def test_a_grid_search_over_a_pipeline():
    rng = np.random.default_rng(0)
    X = rng.normal(3, 2, (150, 2))
    clean = rng.normal(X @ [1, -1] + 5)
    y = clean + 100 * (np.arange(150) % 10 == 0)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), MMDRegressor()),
        {"mmdregressor__fit_intercept": [False, True]},
        scoring="neg_median_absolute_error",
        cv=2,
    )
    search.fit(X, y)
    best = LinearRegression().fit(X, clean).predict(X)
    assert np.abs(search.predict(X) - best).mean() < 0.15
    assert search.best_estimator_[-1].outliers_[::10].all()


def test_tags_and_set_params_are_as_for_scikit_learns_own_models():
    assert get_tags(GammaRegressor()).target_tags.positive_only
    for family in ("normal", "poisson", "negative_binomial", "gamma", "beta"):
        assert get_tags(MMDRegressor(family)).target_tags.positive_only == (family != "normal")
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 4, (200, 1))
    before = (model := MMDRegressor().fit(X, rng.normal(1 + X[:, 0]))).predict(X)
    np.testing.assert_array_equal(model.set_params(family="gamma").predict(X), before)


def test_three_classes_agree_with_the_mle():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = np.array(list("abc"))[
        np.argmax(X @ [[0, 1, -1], [0, 1, 0.5]] + rng.gumbel(size=(2000, 3)), 1)
    ]
    ours, theirs = MMDClassifier().fit(X, y), LogisticRegression().fit(X, y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_ - theirs.coef_[0], atol=0.08)
    assert np.mean(ours.predict(X) == theirs.predict(X)) > 0.97
