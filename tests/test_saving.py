"""Saved fits, and the files that earlier releases left with their users."""

import inspect
import json
import os
import pickle
import re
from dataclasses import replace
from pathlib import Path

import arviz as az
import cloudpickle
import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

from benchmarks.analysis import clustered_data
from benchmarks.common import linear, linear_with_priors, positive, predictor
from numpyro_mmd import Fit, MMDWarning, Simulator, load
from numpyro_mmd._base.status import Check, Outcome
from numpyro_mmd._fit.checks import NAMES
from numpyro_mmd._io import names
from numpyro_mmd._io.netcdf import contents_of
from tests.helpers import KEY, fit
from tests.stored.models import MODELS

STORED = Path(__file__).parent / "stored"


def assert_same_fit(first, second, *args):
    assert repr(first) == repr(second)
    assert first._record.estimate.checks == second._record.estimate.checks
    pd.testing.assert_frame_equal(first.summary(), second.summary())
    np.testing.assert_array_equal(first.weights, second.weights)
    np.testing.assert_array_equal(first.residuals, second.residuals)
    np.testing.assert_array_equal(
        *(f.predict(KEY, *args, num_samples=2)["y"] for f in (first, second))
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    X, y, ids = clustered_data(0)
    X = pd.DataFrame(X, pd.date_range("2020", periods=len(y)), ["one", "between", "within"])
    result, path = (
        fit(linear_with_priors, X, y).clustered(ids),
        tmp_path_factory.mktemp("a") / "f.nc",
    )
    result.save(path)
    return result, path, X


def test_a_loaded_fit_does_what_the_original_did(saved):
    result, path, X = saved
    loaded = load(path, linear_with_priors)
    assert_same_fit(result, loaded, X)
    draws = [f.get_samples(KEY, 5, "bootstrap")["beta"] for f in (result, loaded)]
    np.testing.assert_allclose(*draws)
    assert az.from_netcdf(path).posterior["beta"].shape == (1, 1000, 3)
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    result, path, _ = saved
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", lambda file: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        result.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_bad_files_are_told_apart(saved, tmp_path):
    result, path, _ = saved
    other, content = tmp_path / "other.nc", path.read_bytes()
    for size in (0, 100, len(content) // 2, len(content) - 10):
        other.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            load(other, linear_with_priors)
    other.write_bytes(content)
    with h5py.File(other, "r+") as file:
        file.attrs["numpyro_mmd_format"] = 3
    with pytest.raises(ValueError, match="version 3, which is newer"):
        load(other, linear_with_priors)
    with pytest.raises(ValueError, match="from to_arviz"):
        load(STORED / "739e5c1_arviz.nc", linear_with_priors)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "none.nc", linear_with_priors)


def other_mean(X, y=None):
    linear_with_priors(X**2, y)


def other_prior(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 5).expand([X.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def same_priors_other_family(X, y=None):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([X.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Laplace(X @ beta, sigma), obs=y)


def silent_failure(X, y=None):
    raise AssertionError


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "model, reason",
    [
        (linear, "another prior"),
        (other_prior, "another prior"),
        (same_priors_other_family, "another (law|log-density)"),
        (other_mean, "another (law|log-density)"),
        (lambda x: None, "TypeError"),
        (silent_failure, "AssertionError"),
    ],
)
def test_another_model_is_refused_with_a_reason(saved, version, model, reason):
    with pytest.raises(ValueError, match=f"not the one that was fitted.*{reason}"):
        load(saved[1] if version == 2 else STORED / "format_1_flat.nc", model)


@pytest.mark.parametrize("name", ["hat", "poisson", "binary"])
def test_the_loss_of_format_1_tells_models_apart(name):
    with pytest.raises(ValueError, match="another law or kernel"):
        load(STORED / f"format_1_{name}.nc", lambda X, y: MODELS[name](1.2 * X, y))


def test_a_model_without_a_density_is_known_by_its_draws(tmp_path):
    def model(X, y=None, width=1.0):
        mean, half = predictor(X), width * positive("half")
        numpyro.sample("y", dist.Uniform(mean - half, mean + half), obs=y)

    result = fit(model, np.ones((80, 1)), np.random.default_rng(0).uniform(1, 3, 80))
    result.save(tmp_path / "fit.nc")
    assert repr(load(tmp_path / "fit.nc", model)) == repr(result)
    with pytest.raises(ValueError, match="other draws"):
        load(tmp_path / "fit.nc", lambda X, y: model(X, y, 1.01))


def with_another_loss(source, folder, error):
    """A copy, as a release that computed the loss in another way would have written it."""
    (path := folder / "fit.nc").write_bytes(source.read_bytes())
    with h5py.File(path, "r+") as file:
        name = "mmd_fit/results.estimate.sums.a" if "mmd_fit" in file else "objective/model_model"
        file[name][...] *= 1 + error
    return path


@pytest.mark.parametrize(
    "file, error", [("2_flat", 0.1), ("1_simulator", 0.1), ("1_poisson", 3e-3), ("1_hat", 3e-3)]
)
def test_a_file_opens_if_the_loss_is_computed_another_way(tmp_path, file, error):
    source, model = STORED / f"format_{file}.nc", MODELS[file[2:]]
    expected, loaded = load(source, model), load(with_another_loss(source, tmp_path, error), model)
    for result in (loaded, pickle.loads(cloudpickle.dumps(loaded))):
        pd.testing.assert_frame_equal(result.summary(), expected.summary())


def test_a_multilevel_model_is_known_by_its_densities_and_in_format_1_only_doubted(tmp_path):
    def other(X, *args):
        MODELS["multilevel"](X**2, *args)

    source = STORED / "format_1_multilevel.nc"
    expected = load(source, MODELS["multilevel"])
    with pytest.warns(MMDWarning, match="does not reproduce the file's loss"):
        pd.testing.assert_frame_equal(load(source, other).summary(), expected.summary())
    expected.save(path := tmp_path / "again.nc")
    load(with_another_loss(path, tmp_path, 0.1), MODELS["multilevel"])
    with pytest.raises(ValueError, match="another log-density"):
        load(path, other)


def test_another_simulator_is_refused(tmp_path):
    source, right = STORED / "format_1_simulator.nc", MODELS["simulator"]
    load(source, right).save(tmp_path / "again.nc")
    other = Simulator(
        sample=lambda *args: right.sample(*args) + 0.01,
        init_params=right.init_params,
        constraints=right.constraints,
        backend=right.backend,
    )
    for path in (source, tmp_path / "again.nc"):
        with pytest.raises(ValueError, match="other draws"):
            load(path, other)


def test_checks_come_back_in_this_releases_order(saved, tmp_path):
    record, last = saved[0]._record, Check(NAMES[-1], "failed", "A warning.")
    retired = Check("retired", "failed", "Another warning.")
    checks = (retired, Check("gone", "passed", ""), last)
    Fit(replace(record, estimate=replace(record.estimate, checks=checks))).save(tmp_path / "fit.nc")
    *unknown, known, other = load(tmp_path / "fit.nc", linear_with_priors)._record.estimate.checks
    assert [check[:2] for check in unknown] == [(name, "skipped") for name in NAMES[:-1]]
    assert (known, other) == (last, retired)


def test_every_status_of_format_1_is_still_known():
    stored = "converged max_steps not_finite stalled noisy unsettled optimiser_short"
    stored += " optimiser_diverged separated runaway collapsed saddle"
    read = names.ESTIMATE.parts["outcome"].parts["status"].read
    assert [Outcome(read(name)).converged for name in stored.split()] == [True] + [False] * 11


def records(record):
    yield record
    for part in record.parts.values():
        if isinstance(part, names.Record):
            yield from records(part)


def test_no_field_of_a_result_is_left_out_of_the_file():
    left_out = {
        field
        for record in (*records(names.SETTINGS), *records(names.ESTIMATE))
        for field in inspect.signature(record.kind).parameters
        if field not in record.parts
    }
    # The solver's next step off a saddle, and the rows of refits whose results are stored.
    assert left_out == {"escape", "suspect_rows"}


def test_xarray_alone_reads_the_results(saved):
    result, path, X = saved
    params, rows, data, model = (
        xr.load_dataset(path, group=g, engine="h5netcdf")
        for g in ("params", "rows", "data", "model")
    )
    assert json.loads(params.attrs["labels"]) == ["beta[0]", "beta[1]", "beta[2]", "sigma"]
    np.testing.assert_array_equal(params["estimate"], result.summary().estimate)
    np.testing.assert_allclose(params["std_error"], result.summary().std_error)
    np.testing.assert_array_equal(rows["weights.0"], result.weights)
    law = stats.norm(X @ result.params["beta"], result.params["sigma"])
    np.testing.assert_allclose(model["log_density"][:, 0], law.logpdf(data["y"]))


def test_the_manual_lists_every_name(saved):
    manual = (STORED.parent.parent / "docs/format.md").read_text()
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#|\Z)", manual, re.M | re.S))
    files = [saved[1], *(STORED / f"format_1_{name}.nc" for name in MODELS)]
    used = {(g, n) for path in files for g, entries in contents_of(path).items() for n in entries}
    parts = [
        p for r in (*records(names.SETTINGS), *records(names.ESTIMATE)) for p in r.parts.values()
    ]
    paths = [getattr(p, "name", p) for p in parts if not isinstance(p, names.Record)]
    used |= {tuple(path.split("/")) for path in paths}
    given = ("data", "options")
    assert not [(g, n) for g, n in used if g not in given and f"`{n}`" not in sections[g]]


@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_saving_keeps_a_files_mode_and_a_link(saved, tmp_path, monkeypatch, mode):
    path, link, drafts = tmp_path / "fit.nc", tmp_path / "latest.nc", []
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    monkeypatch.setattr("os.fsync", lambda file: drafts.append(os.fstat(file.fileno()).st_mode))
    saved[0].save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == mode
    assert [draft & 0o777 & ~mode for draft in drafts] == [0]
    assert repr(load(path, linear_with_priors)) == repr(saved[0])
    with pytest.raises(IsADirectoryError):
        saved[0].save(tmp_path)


def test_a_function_among_the_arguments_is_given_again(tmp_path):
    def model(X, link, y=None):
        numpyro.sample("y", dist.Normal(link(predictor(X)), positive("sigma")), obs=y)

    X, y, _ = clustered_data(0)
    result = fit(model, X, jnp.negative, y)
    with pytest.warns(MMDWarning, match=r"load\(path, model, link=...\)"):
        result.save(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="here, link"):
        load(tmp_path / "fit.nc", model)
    assert repr(load(tmp_path / "fit.nc", model, link=jnp.negative)) == repr(result)


def test_a_kernel_that_is_given_again_is_known_by_a_random_loss(tmp_path):
    def kernel(a, b, width=2.0):
        return jnp.exp(-jnp.sum((a - b) ** 2) / width**2)

    X, y, _ = clustered_data(0)
    result = fit(linear, X, y, kernel=kernel, gradient="pathwise")
    assert result._record.fitted.objective.loss.random
    with pytest.warns(MMDWarning, match="kernel=..."):
        result.save(tmp_path / "fit.nc")
    assert repr(load(tmp_path / "fit.nc", linear, kernel=kernel)) == repr(result)
    with pytest.raises(ValueError, match="another law or kernel"):
        load(tmp_path / "fit.nc", linear, kernel=lambda a, b: kernel(a, b, 3.0))


def test_what_format_1_only_flagged_is_among_its_warnings(tmp_path):
    (path := tmp_path / "fit.nc").write_bytes((STORED / "format_1_flat.nc").read_bytes())
    with h5py.File(path, "r+") as file:
        file["mmd_fit/results.estimate.sandwich.edge"][-1] = 1
    last = load(path, linear_with_priors)._record.estimate.checks[-1]
    assert last[:2] == ("warnings_when_fitted", "failed") and "boundary" in last.detail


def test_what_release_739e5c1_stored_still_opens():
    assert az.from_netcdf(STORED / "739e5c1_arviz.nc").posterior.sizes["chain"] == 1
    params = pickle.loads((STORED / "739e5c1_params.pickle").read_bytes())
    assert all(np.isfinite(value).all() for value in params.values())
