"""The name in a file of each field of the engine's records.

The names are the format, and docs/format.md lists them. The records may change freely: to store a
new field, name it here and there. Every option is stored under its own name. A field whose name a
file lacks takes its value from `_DEFAULTS`, or else the record's own default.
"""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from .._base.status import Check, Outcome, Status
from .._core.data import KernelScaling
from .._covariance.curvature import Scoring
from .._covariance.sandwich import Bread, Sandwich
from .._fit.checks import NAMES
from .._fit.estimate import Estimate, Settings
from .._kernels.gradients import Route
from .._kernels.loss import Sums
from .._multilevel.errors import RandomEffects
from .._multilevel.freedom import Satterthwaite
from .._multilevel.marginal import Slopes
from .._numerics.blocks import Root
from .._numerics.preconditioner import Preconditioner
from .._objective.options import Options
from .._simulation.emulator import Rows, Table
from .._stages.screening.report import Suspect
from .outline import Contents


class Coded(NamedTuple):
    """An entry that the file holds in a plainer type than the engine does."""

    name: str
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


class Record:
    """A type, and for each field its ``group/name``, a `Coded` entry or another `Record`."""

    def __init__(self, kind: Callable[..., Any], /, **parts: "str | Coded | Record") -> None:
        self.kind, self.parts = kind, parts


def _table(name: str, build: Callable[[list[dict[str, Any]]], Any]) -> Coded:
    """A sequence of named tuples or dataclasses, which the file holds as a list of dictionaries.

    A DataFrame needs no coding: give it a plain name.
    """
    return Coded(
        name,
        lambda rows: [r._asdict() if hasattr(r, "_asdict") else asdict(r) for r in rows],
        build,
    )


def _checks(rows: list[dict[str, Any]]) -> tuple[Check, ...]:
    """This release's checks in their order, and then any other that the file records as failed."""
    stored = [Check(**row) for row in rows]
    by_name = {check.name: check for check in stored}
    missing = "The release that saved this fit did not record this check."
    return (
        *(by_name.get(name, Check(name, "skipped", missing)) for name in NAMES),
        *(check for check in stored if check.name not in NAMES and check.status == "failed"),
    )


# For the entries that a file may lack, by ``group/name``. An optimiser is no part of the result.
_DEFAULTS: dict[str, Any] = {"options/optim": None}

OPTIONS = Record(Options, **{f.name: f"options/{f.name}" for f in fields(Options)})

SETTINGS = Record(
    Settings,
    routes=_table("objective/integration", lambda rows: tuple(Route(**row) for row in rows)),
    scaling=Record(
        KernelScaling,
        centre="objective/centres",
        scale="objective/bandwidths",
        class_weights="objective/class_gains",
        class_offsets="objective/class_floors",
    ),
    inlier_shares="objective/inlier_shares",
    rates="objective/learning_rates",
    importance="rows/loss_weights",
    dropped="rows/dropped",
    held="params/held",
    cleaned="rows/cleaned_responses",
)

_SANDWICH = Record(
    Sandwich,
    root="covariance/root",
    at_bound="covariance/at_bound",
    unidentified="covariance/undetermined",
    saddle="covariance/saddle",
    rates="covariance/learning_rates",
    preconditioner=Record(
        Preconditioner, basis="covariance/basis", undetermined="covariance/outside_basis"
    ),
    inverse="covariance/inverse_hessian",
    bread=Record(
        Bread,
        gain="covariance/sensitivity",
        freedom="covariance/residual_df_share",
        prior="covariance/prior_information",
        profile="covariance/score_map",
        scoring=Record(
            Scoring,
            theta="covariance/score_point",
            c="covariance/score_inlier_shares",
            directions="covariance/score_directions",
            seeds="covariance/score_seeds",
        ),
    ),
)

_RANDOM_EFFECTS = Record(
    RandomEffects,
    theta="effects/standardised",
    effects="effects/effect_entries",
    fixed="effects/fixed_entries",
    num_scales="effects/num_scales",
    spread="covariance/fixed_root",
    gain="covariance/fixed_sensitivity",
    rows="rows/likelihood_weights",
    clusters="rows/independent_sets",
    posterior_sd_ratio="effects/posterior_sd_ratio",
    slopes=Record(Slopes, linear="effects/slopes", shrinking="effects/log_slopes"),
    root=Record(
        Root,
        upper="effects/root_upper",
        coupling="effects/root_coupling",
        first="effects/eliminated_first",
        places="effects/block_positions",
    ),
    precisions="effects/precisions",
    outlying="effects/outlying",
    at_bound="covariance/multilevel_at_bound",
    unidentified="covariance/multilevel_undetermined",
    saddle="covariance/multilevel_saddle",
    interior="effects/sampler_start",
    satterthwaite=Record(
        Satterthwaite,
        columns="covariance/coefficient_root",
        changes="covariance/information_slopes",
    ),
)

_TABLE = Record(
    Table,
    rows=Record(
        Rows,
        centre="simulator/centres",
        spread="simulator/spreads",
        bandwidth="simulator/bandwidths",
        mean="simulator/mean_features",
        slopes="simulator/feature_slopes",
        location="simulator/location_slopes",
        log_scale="simulator/log_scale_slopes",
    ),
    anchor="simulator/point",
    steps="simulator/steps",
    atom="simulator/atom",
    warp="simulator/warp",
    reference_draw="simulator/draw",
)

ESTIMATE = Record(
    Estimate,
    values="params/estimate",
    theta="params/unconstrained",
    collapsed="params/collapsed",
    weights="rows/weights",
    flags="rows/outliers",
    leverage_weights="rows/leverage_weights",
    sums=Record(
        Sums, a="objective/model_model", b="objective/model_data", constant="objective/data_data"
    ),
    losses="objective/losses",
    reasons="objective/reasons",
    seed="objective/seed",
    outcome=Record(
        Outcome,
        status=Coded("checks/convergence", lambda s: s.name.lower(), lambda s: Status[s.upper()]),
        detail="checks/convergence_detail",
    ),
    exact="checks/exact_fit",
    variational="checks/variational",
    withheld=Coded("checks/withheld_sites", list, tuple),
    rough="checks/errors_withheld",
    checks=_table("checks/results", _checks),
    suspects=_table("checks/suspect_covariates", lambda rows: tuple(Suspect(**r) for r in rows)),
    sandwich=_SANDWICH,
    random_effects=_RANDOM_EFFECTS,
    table=_TABLE,
)


def store(value: Any, record: Record, contents: Contents) -> None:
    """Add the fields of ``value`` to ``contents``. A record that is None adds nothing."""
    for field, part in record.parts.items() if value is not None else ():
        entry = getattr(value, field)
        if isinstance(part, Record):
            store(entry, part, contents)
            continue
        path, entry = (part.name, part.write(entry)) if isinstance(part, Coded) else (part, entry)
        group, name = path.split("/")
        contents.setdefault(group, {})[name] = entry


def restore(record: Record, contents: Contents) -> Any:
    """The inverse of `store`. None if the file has none of the record's entries."""
    found, defaults = dict[str, Any](), dict[str, Any]()
    for field, part in record.parts.items():
        if isinstance(part, Record):
            inner = restore(part, contents)
            (defaults if inner is None else found)[field] = inner
            continue
        path, read = (part.name, part.read) if isinstance(part, Coded) else (part, lambda v: v)
        group, name = path.split("/")
        if name in contents.get(group, {}):
            found[field] = read(contents[group][name])
        elif path in _DEFAULTS:
            defaults[field] = read(_DEFAULTS[path])
    return record.kind(**defaults, **found) if found else None
