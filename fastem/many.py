"""One model for each of many tables."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state

from fastem._data.frames import as_frame
from fastem._errors import collected_warnings, warn
from fastem._estimators.base import Estimator
from fastem._estimators.sklearn_private import check_arguments
from fastem._kernels.runtime.side_by_side import side_by_side

_MOST_NAMED = 5  # tables, in one warning


def fit_many(estimator: BaseEstimator, tables: Any, sample_weights: Any = None) -> Any:
    """Fit a copy of the estimator to each table, on all cores, with the results of separate fits.

    Parameters
    ----------
    estimator : one of fastem's estimators
        It is not changed.
    tables : iterable or mapping
        Each is anything that `fit` takes. They may differ in length and in width.
    sample_weights : iterable or mapping, optional
        Each table's `sample_weight`, which may be None; in the same order, or by the same keys.

    Returns
    -------
    list or dict
        The fitted copies: a dict if `tables` is a mapping. An error or a warning names its table.
    """
    if not isinstance(estimator, Estimator):
        raise TypeError(f"fit_many takes one of fastem's estimators, not {estimator!r}.")
    check_arguments(estimator)
    named, template = _named(tables), clone(estimator)
    weights = _matched(sample_weights, named)
    # With no seed of their own, the fits would take NumPy's global numbers in no fixed order.
    is_global = template.random_state is None
    seeds = check_random_state(None).randint(2**31, size=len(named) * is_global).tolist()

    def fit(place: int, name: Any) -> tuple[Any, list[Any]]:
        model = _blank_copy(template)
        try:
            with collected_warnings() as warnings:
                model.random_state = seeds[place] if is_global else model.random_state
                model.fit(named[name], sample_weight=weights[place])
        except (TypeError, ValueError) as error:
            error.args = (f"Table {name!r}: {error}",)
            raise
        except Exception as error:
            error.add_note(f"This came from table {name!r}.")
            raise
        model.random_state = None if is_global else model.random_state
        return model, warnings

    found = dict(zip(named, side_by_side(fit, list(enumerate(named))), strict=True))
    _warn_once({name: warnings for name, (_, warnings) in found.items()})
    models = {name: model for name, (model, _) in found.items()}
    return models if isinstance(tables, Mapping) else list(models.values())


def _named(tables: Any) -> dict[Any, Any]:
    if isinstance(tables, Mapping):
        return dict(tables)
    is_one = as_frame(tables) is not None or (isinstance(tables, np.ndarray) and tables.ndim == 2)
    if is_one or isinstance(tables, str) or not isinstance(tables, Iterable):
        raise TypeError(
            "tables must be a list or a dict of tables. For a model of each column of X, pass "
            "numpy.asarray(X).T[:, :, None]."
        )
    return dict(enumerate(tables))


def _matched(sample_weights: Any, named: dict[Any, Any]) -> list[Any]:
    if sample_weights is None:
        return [None] * len(named)
    if isinstance(sample_weights, Mapping):
        if unmatched := sample_weights.keys() ^ named.keys():
            raise ValueError(
                f"Only one of tables and sample_weights has the key {unmatched.pop()!r}."
            )
        return [sample_weights[name] for name in named]
    if len(found := list(sample_weights)) != len(named):
        raise ValueError(f"There are {len(named)} tables, but {len(found)} sample_weights.")
    return found


def _blank_copy(template: Any) -> Any:
    """`clone` takes as long as a small fit. Only arguments that could change need copies."""
    found = object.__new__(type(template))
    for name, value in vars(template).items():
        is_plain = value is None or isinstance(value, str | int | float | tuple)
        vars(found)[name] = value if is_plain else copy.deepcopy(value)
    return found


def _warn_once(warnings: dict[Any, list[tuple[str, type[Warning]]]]) -> None:
    tables: dict[tuple[str, type[Warning]], list[Any]] = {}
    for name, own in warnings.items():
        for each in dict.fromkeys(own):
            tables.setdefault(each, []).append(name)
    for (message, category), names in tables.items():
        rest = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        listed = ", ".join(map(repr, names[:_MOST_NAMED]))
        warn(f"Table{'s' * (len(names) > 1)} {listed}{rest}: {message}", category)
