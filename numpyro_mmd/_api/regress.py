"""`regress`: from a formula to a fit."""

from typing import Any

import jax
import numpy as np
from formulaic.utils.context import capture_context

from .._model.formula import tables
from .._model.formula.advice import spelt
from .._model.formula.design import Design, unused
from .._model.formula.families import FAMILIES, check_parts
from .._model.formula.model import Regression
from .._model.formula.parsing import further_formulas, parsed
from .._objective.options import check_choice
from .._record import FitRecord
from .constants import with_constants_of_kept_rows
from .fit import Fit
from .mmd import MMD, unchecked, with_warnings


def regress(
    formula: str,
    data: Any,
    family: str = "normal",
    *,
    link: str | None = None,
    dispersion: str | None = None,
    zeros: str | None = None,
    censored: Any = None,
    weights: Any = None,
    offset: Any = None,
    rng_key: jax.Array | None = None,
    **options: Any,
) -> Fit:
    """A robust fit of a formula, such as ``"y ~ x + bs(age, df=4) + site + (1 + x | school)"``.

    Args:
        formula: In formulaic's syntax, with group terms as in lme4. It is code, and is evaluated.
        data: A pandas or polars frame. Rows with a missing value that matters are dropped.
        family: ``"normal"``, ``"student_t"``, ``"logistic"``, ``"binomial"``, ``"poisson"``,
            ``"negative_binomial"``, ``"gamma"``, ``"weibull"``, ``"lognormal"``,
            ``"loglogistic"``, ``"beta"`` or ``"ordinal"``.
        link: By default the identity for the first two, the logit for a probability, else the log.
        dispersion: A formula such as ``"~ w"``, for the logarithm of the family's own parameter.
        zeros: A formula for the log-odds of an extra zero: inflation for counts, and a hurdle for
            a positive family.
        censored: A column's name, or a value for each row: booleans or 0 and 1, where true is
            censored on the right; or ``"left"``, ``"right"`` and ``"none"``.
        weights: A column's name, or a value for each row: frequencies or, with
            ``weighting="sampling"``, survey weights. For binomial proportions, the trials.
        offset: The same, added to the linear predictor.
        rng_key: It matters only where something is simulated, as for the residuals of counts.
        options: Those of `MMD`.
    """
    check_choice("family", family, tuple(FAMILIES))
    special = {"weights": weights, "offset": offset, "censored": censored}
    further = further_formulas(dispersion, zeros)
    call = {"link": link, **further, **special, **options, "progress_bar": None}
    link = FAMILIES[family].links[0] if link is None else link
    check_choice(f"The link of a {family} regression", link, FAMILIES[family].links)
    check_parts(family, [*further, *["censored"] * (censored is not None)])
    if censored is not None and options.get("marginalize"):
        raise ValueError("marginalize cannot be combined with censored=. Leave it out.")
    frame, names = tables.as_frame(data).copy(), []
    for role, given in special.items():
        names.append(given if given is None or isinstance(given, str) else unused(role, frame))
        if given is not None:
            frame[names[-1]] = tables.column_of(frame, given, role).array
    read = parsed(formula, family, list(frame), names, capture_context(1) or {}, further)
    design = Design.of_frame(read, frame, family, link, *names)
    key = np.zeros(2, np.uint32) if rng_key is None else rng_key  # The words of key 0.

    def fit(design: Design) -> FitRecord:
        return unchecked(
            MMD(Regression(design, spelt(call)), **options), key, ((), design.arguments)
        )

    return Fit(with_warnings(with_constants_of_kept_rows(design, fit), for_sampling=False))
