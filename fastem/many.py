"""One model for each of many tables."""

import copy
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state

from fastem._data.frames import as_frame
from fastem._errors import collected_warnings, warn
from fastem._estimators.base import Estimator
from fastem._estimators.randomness import in_place_of_global
from fastem._estimators.sklearn_private import check_arguments
from fastem._kernels.runtime.side_by_side import side_by_side

_MOST_NAMED = 5  # tables, in one warning


def fit_many(estimator: BaseEstimator, tables: Any, sample_weights: Any = None) -> Any:
    """Fit a copy of the estimator to each table, side by side, with the results of separate fits.

    Parameters
    ----------
    estimator : one of fastem's estimators
        It is not changed. If it is fitted and has `warm_start`, each copy goes on from that fit.
    tables : iterable, mapping, or a data frame's groups
        Each is anything that `fit` takes. They may differ in length and in width.
    sample_weights : iterable, mapping or groups, optional
        Each table's `sample_weight`, which may be None; in the same order, or by the same keys.

    Returns
    -------
    list or dict
        The fitted copies: a dict if the tables have keys. An error or a warning names its table.
    """
    if not isinstance(estimator, Estimator):
        raise TypeError(f"fit_many takes one of fastem's estimators, not {estimator!r}.")
    check_arguments(estimator)
    is_one = as_frame(tables) is not None or (isinstance(tables, np.ndarray) and tables.ndim == 2)
    if is_one or isinstance(tables, str) or not isinstance(tables, Iterable):
        raise TypeError(
            "tables must be a list or a dict of tables. For a model of each column of X, pass "
            "numpy.asarray(X).T[:, :, None]."
        )
    tables, template = _gathered(tables), estimator if estimator._is_warm() else clone(estimator)
    named = tables if isinstance(tables, dict) else dict(enumerate(tables))
    weights, seeds = _matched(sample_weights, named), [None] * len(named)
    if template.random_state is None:  # threads would take NumPy's global numbers in no fixed order
        seeds = check_random_state(None).randint(2**31, size=len(named)).tolist()

    def fit(name: Any, sample_weight: Any, seed: int | None) -> tuple[Any, list[Any]]:
        model = _copy(template)
        in_place_of_global.set(seed)
        try:
            with collected_warnings() as warnings:
                return model.fit(named[name], sample_weight=sample_weight), warnings
        except (TypeError, ValueError) as error:
            error.args = (f"Table {name!r}: {error}",)
            raise
        except Exception as error:
            error.add_note(f"This came from table {name!r}.")
            raise
        finally:
            in_place_of_global.set(None)

    results = side_by_side(fit, list(zip(named, weights, seeds, strict=True)))
    found = dict(zip(named, results, strict=True))
    _warn_once({name: warnings for name, (_, warnings) in found.items()})
    models = {name: model for name, (model, _) in found.items()}
    return models if isinstance(tables, dict) else list(models.values())


def _gathered(given: Any) -> Any:
    """A dict if the items have keys, as in a pandas Series or `groupby`; or else a list."""
    if callable(getattr(type(given), "items", None)):
        items = list(given.items())
    else:
        # A generator may fill the same array again for its next item.
        items = [*map(_detached, given)] if isinstance(given, Iterator) else [*given]
        if not (items and all(map(_is_keyed, items))):
            return items
    if len(found := dict(items)) < len(items):
        raise ValueError("Two tables, or two sample_weights, have the same key.")
    return found


def _detached(item: Any) -> Any:
    if _is_keyed(item):
        return item[0], _detached(item[1])
    return item.copy("K") if type(item) is np.ndarray else item


def _is_keyed(item: Any) -> bool:
    is_pair = type(item) is tuple and len(item) == 2
    return is_pair and isinstance(item[0], Hashable) and len(getattr(item[1], "shape", ())) > 0


def _matched(sample_weights: Any, named: dict[Any, Any]) -> list[Any]:
    found = [None] * len(named) if sample_weights is None else _gathered(sample_weights)
    if isinstance(found, dict):
        if unmatched := found.keys() ^ named.keys():
            raise ValueError(
                f"Only one of tables and sample_weights has the key {unmatched.pop()!r}."
            )
        return [found[name] for name in named]
    if len(found) != len(named):
        raise ValueError(f"There are {len(named)} tables, but {len(found)} sample_weights.")
    return found


def _copy(template: Any) -> Any:
    """`clone` takes as long as a small fit. Only values that could change need copies."""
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
        rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(map(repr, names[:_MOST_NAMED]))
        warn(f"{'Tables' if len(names) > 1 else 'Table'} {listed}{rest}: {message}", category)
