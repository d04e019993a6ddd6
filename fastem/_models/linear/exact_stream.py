"""`partial_fit` for PPCA on complete rows, whose moments add exactly in any order."""

from dataclasses import dataclass, replace

import numpy as np

from fastem._data.block import Block
from fastem._data.dataset import Dataset
from fastem._data.statistics import ColumnStatistics
from fastem._engine.stepwise import Arrays, Stepwise
from fastem._models.gaussian.family import restore_moments
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.gaussian.moments import Moments, take_moments
from fastem._models.linear.closed_form import Solver, Spread
from fastem._models.linear.params import LinearParams

_FULL = LAYOUTS["full"]


@dataclass(frozen=True)
class ExactStream(Stepwise[LinearParams]):
    """The statistics are the rows' own mean and scatter, and the M-step is a whole fit to those."""

    solve: Solver
    columns: ColumnStatistics  # of all the rows so far

    adds_exactly = True

    def arrange(self, data: Dataset, params: LinearParams, is_once: bool = False) -> Dataset:
        return data

    def e_step(self, params: LinearParams, block: Block) -> Moments:
        moments = take_moments(block, _FULL, np.zeros_like(block.weights), block.centre[None])
        return replace(moments, objective=params.sums(block).objective)

    def m_step(self, params: LinearParams, statistics: Moments) -> LinearParams:
        return self.solve(Spread.of(statistics), self.columns).params

    def implied_statistics(self, params: LinearParams) -> Moments:
        covariances = params.mixing @ params.mixing.mT + np.diag(params.noise[0])
        return Moments(_FULL, np.ones(1), params.means, covariances)

    def least_memory(self, params: LinearParams, statistics: Moments) -> float:
        return np.inf

    def restore(self, params: LinearParams, arrays: Arrays) -> Moments:
        return restore_moments(_FULL, params.means.shape, arrays)
