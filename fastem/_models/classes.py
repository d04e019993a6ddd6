"""A mixture of classes, each of which is a mixture itself, for rows whose class may be unknown.

McLachlan (1975), "Iterative reclassification procedure for constructing an asymptotically optimal
rule of allocation in discriminant analysis". A row of unknown class is shared among the classes by
their posterior, and each class's own E-step then gets the rows with those weights.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from fastem._data.block import KNOWN
from fastem._data.dataset import Dataset
from fastem._data.in_memory import InMemory
from fastem._data.statistics import add
from fastem._engine.protocol import Fittable, OneBlock
from fastem._typing import Array

_LEAST_SHARE = 1e-12  # of a row. A class is spared the rows of which it has less.


class ClassParams(NamedTuple):
    priors: Array
    mixtures: list[Any]


class ClassSums(NamedTuple):
    objective: float
    counts: Array
    statistics: list[Any]  # each class's own


@dataclass(frozen=True)
class _Rows(OneBlock):
    """Each class's own rows, and those of unknown class."""

    known: list[Any]
    unknown: InMemory
    total_weight: float


@dataclass(frozen=True)
class Classes(Fittable[ClassParams]):
    models: Sequence[Fittable[Any]]

    def arrange(self, data: Dataset, params: ClassParams, is_once: bool = False) -> _Rows:
        assert isinstance(data, InMemory)
        unknown, *parts = (of_class(data, label) for label in range(-1, len(self.models)))
        each = zip(self.models, parts, params.mixtures, strict=True)
        known = [model.arrange(rows, own) for model, rows, own in each]
        return _Rows(known, unknown, data.total_weight)

    def e_step(self, params: ClassParams, block: _Rows) -> ClassSums:
        rows, log_priors = block.unknown, np.log(params.priors)
        joint = np.column_stack([own.infer(rows.X, "evidence") for own in params.mixtures])
        evidence = logsumexp(joint + log_priors, axis=1)
        shares = np.exp(joint + log_priors - evidence[:, None])
        objective, counts, statistics = rows.weights @ evidence, rows.weights @ shares, []
        for c, (model, own) in enumerate(zip(self.models, params.mixtures, strict=True)):
            e_step, known = functools.partial(model.e_step, own), block.known[c]
            sums, used = known.reduce(e_step), np.flatnonzero(shares[:, c] > _LEAST_SHARE)
            objective += sums.objective + known.total_weight * log_priors[c]
            counts[c] += known.total_weight
            if len(used):
                some = rows.subset(used, rows.weights[used] * shares[used, c])
                sums = add(sums, model.arrange(some, own, is_once=True).reduce(e_step))
            statistics.append(sums)
        return ClassSums(float(objective), counts, statistics)

    def m_step(self, params: ClassParams, statistics: ClassSums) -> ClassParams:
        each = zip(self.models, params.mixtures, statistics.statistics, strict=True)
        mixtures = [model.m_step(own, sums) for model, own, sums in each]
        return ClassParams(statistics.counts / statistics.counts.sum(), mixtures)

    def begin(self, params: ClassParams) -> ClassParams:
        each = zip(self.models, params.mixtures, strict=True)
        return params._replace(mixtures=[model.begin(own) for model, own in each])

    def penalty(self, params: ClassParams) -> float:
        each = zip(self.models, params.mixtures, strict=True)
        return sum(model.penalty(own) for model, own in each)

    def count_parameters(self, params: ClassParams) -> int:
        each = zip(self.models, params.mixtures, strict=True)
        return sum(1 + model.count_parameters(own) for model, own in each) - 1


def of_class(rows: InMemory, label: int) -> InMemory:
    """Those that have this known label, and weight."""
    chosen = np.flatnonzero((rows.extras[KNOWN] == label) & (rows.weights > 0))
    return rows.unlabelled().subset(chosen, rows.weights[chosen])
