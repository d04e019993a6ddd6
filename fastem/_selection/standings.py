"""The candidates of a search, with their criteria."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastem import _formulas
from fastem._data.block import KNOWN
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import weighted_sum
from fastem._engine.driver import Fit
from fastem._models.mixture import responsibilities_in_parts
from fastem._typing import Array


class Candidate(NamedTuple):
    covariance_type: str | None  # None for a mixture that has none
    n_components: int
    n_parameters: int
    fit: Fit[Any] | None  # None if it collapsed


@dataclass(frozen=True)
class Standings:
    """The candidates so far, each with its row of `MixtureSelector.results_`."""

    criterion: str
    names: Sequence[str | None]  # of the covariance types, whose order the table keeps
    data: Dataset
    held_out: InMemory | None
    candidates: list[Candidate] = field(default_factory=list)
    table: list[dict[str, Any]] = field(default_factory=list)

    def add(self, candidate: Candidate) -> None:
        earlier = self.names[: self.names.index(candidate.covariance_type) + 1]
        place = sum(each.covariance_type in earlier for each in self.candidates)
        self.table.insert(place, self._describe(candidate))
        self.candidates.insert(place, candidate)

    def ranked(self) -> Iterator[tuple[int, Fit[Any]]]:
        """The fits with their places in the table. The best comes first."""
        sign = -1 if self.criterion == "heldout" else 1
        # Of models that coincide, the first wins, whatever rounding did to their values.
        values = [float(f"{sign * row[self.criterion]:.12g}") for row in self.table]
        for index in np.argsort(values, kind="stable"):
            if (fit := self.candidates[index].fit) is not None:
                yield int(index), fit

    def leader(self) -> tuple[int, Fit[Any]] | None:
        return next(self.ranked(), None)

    def _describe(self, candidate: Candidate) -> dict[str, Any]:
        name, size, n_parameters, fit = candidate
        log_likelihood = surprise = heldout = math.nan
        if fit is not None:
            totals = functools.partial(_likelihood_and_surprise, fit.result.params)
            log_likelihood, surprise = self.data.reduce_chunks(totals)
            if self.held_out is not None:
                heldout = totals(self.held_out)[0] / self.held_out.total_weight
        bic = _formulas.bic(log_likelihood, n_parameters, self.data.total_weight)
        return {
            **({} if name is None else {"covariance_type": name}),
            "n_components": size,
            "n_parameters": n_parameters,
            "log_likelihood": log_likelihood,
            "bic": bic,
            "icl": _formulas.icl(bic, surprise),
            "aic": _formulas.aic(log_likelihood, n_parameters),
            **({} if self.held_out is None else {"heldout": heldout}),
            "n_iter": len(fit.result.bounds) if fit else 0,
            "converged": bool(fit and fit.result.converged),
            "collapsed": fit is None,
        }


def _likelihood_and_surprise(params: Any, rows: InMemory) -> Array:
    """The log-likelihood, with that of any known labels; and −log p of the other rows' labels."""
    evidence, surprise = params.infer(rows.X, "evidence"), np.zeros(rows.n_rows)
    known = rows.extras.get(KNOWN)
    for part, table in responsibilities_in_parts(params, rows.X):
        surprise[part] = -np.log(table.max(axis=1))
        if known is not None:
            is_known = known[part] >= 0
            own = table[np.arange(len(table)), known[part]]
            evidence[part] += is_known * np.log(np.maximum(own, np.finfo(float).tiny))
            surprise[part] *= ~is_known
    return np.array([weighted_sum(each, rows.weights) for each in (evidence, surprise)])
