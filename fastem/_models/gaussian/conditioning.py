"""What a mixture of Gaussians says of incomplete rows: the one place where it is conditioned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.block import Block
from fastem._data.missing import incomplete_parts
from fastem._data.views import as_view
from fastem._errors import TOO_FAR
from fastem._kernels.micro.moments import PRODUCTS, SQUARES
from fastem._kernels.micro.products import in_quads
from fastem._kernels.micro.scores import DIAGONAL, ISOTROPIC, GaussianTables
from fastem._kernels.micro.stages import RawSums
from fastem._kernels.micro.strips import View
from fastem._kernels.micro.student import Tails
from fastem._kernels.passes.incomplete import ConditioningTables, Fills, incomplete_pass
from fastem._kernels.passes.scoring import Outputs
from fastem._kernels.runtime.elementary import exp_limit
from fastem._kernels.runtime.processor import strip_rows
from fastem._typing import FLOAT64, Array


@dataclass(frozen=True)
class Conditioner:
    tables: ConditioningTables
    tails: Tails | None = None  # which make Student-t's of the Gaussians, but not for `impute`

    @classmethod
    def of(cls, components: GaussianTables, roots: Array, log_priors: Array) -> Self:
        """From float64 components that are not whitened, and their layout's `kernel_factors`."""
        n_components, n_features = components.means.shape
        components = components._replace(cutoffs=np.maximum(components.cutoffs, exp_limit(FLOAT64)))
        if components.form in (DIAGONAL, ISOTROPIC):
            shape = (n_components, 1, n_features)
            components = components._replace(
                form=DIAGONAL, factors=np.full(shape, components.factors)
            )
            precisions = np.concatenate(
                [np.full(shape, roots**-2), np.full(shape, -np.log(roots))], axis=1
            )
            quads = np.empty((0, 0, 0, 0))
        else:
            precisions = np.zeros((len(roots), n_features + 1, n_features + 1))
            precisions[:, :-1, :-1] = roots.mT @ roots
            quads = in_quads(precisions[:, :-1])
        priors = log_priors - components.offset
        return cls(ConditioningTables(components, precisions, quads, priors))

    def moments(self, block: Block, origins: Array, kind: int) -> RawSums:
        """As the mixture pass gives them for complete rows."""
        nothing = Outputs.allocate(0, len(origins), FLOAT64), self._fills(0, 0, 0)
        rows = block.rows, block.weights, block.most_missing
        return incomplete_pass(*rows, self.tables, self.tails, origins, kind, *nothing)

    def score(self, block: Block, outputs: Outputs) -> None:
        """As the scoring pass does for a block of complete rows."""
        self._run(block.rows, block.most_missing, outputs, self._fills(0, 0, 0))

    def infer(self, X: Array, wanted: str, out: Array) -> bool:
        """Write one field of `Outputs` for the incomplete rows. Say whether any overflowed."""
        n_components, overflowed = len(self.tables.priors), False
        offset = self.tables.components.offset if wanted == "scores" else 0
        for indices, rows, most_missing in incomplete_parts(X, n_components):
            outputs = Outputs.allocate(len(rows), n_components, FLOAT64, wanted)
            overflowed |= self._run(as_view(rows), most_missing, outputs, self._fills(0, 0, 0))
            with np.errstate(over="ignore"):
                out[indices] = getattr(outputs, wanted) + offset
        return overflowed

    def distances(self, rows: Array, most_missing: int) -> tuple[Array, Array]:
        """For each of some incomplete rows and each component, the two parts of its score.

        They are the squared distance of the observed values, and what the missing ones add to the
        log normaliser. The second is the score that is left when every factor is zero.
        """
        components, zeros = self.tables.components, np.zeros(len(self.tables.priors))
        found = []
        for factors in (components.factors, 0 * components.factors):
            bare = components._replace(constants=zeros, factors=factors, cutoffs=zeros - np.inf)
            outputs = Outputs.allocate(len(rows), len(zeros), FLOAT64, "scores")
            other = type(self)(self.tables._replace(components=bare, priors=zeros))
            other._run(as_view(rows), most_missing, outputs, self._fills(0, 0, 0))
            found.append(outputs.scores)
        return 2 * (found[1] - found[0]), found[1]

    def impute(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        """Replace NaN in X with conditional means, or with draws if there is an `rng`."""
        outputs = Outputs.allocate(0, len(self.tables.priors), FLOAT64)
        for indices, rows, most_missing in incomplete_parts(X):
            n_rows, cells = len(rows), np.divmod(np.flatnonzero(np.isnan(rows)), X.shape[1])
            fills = self._fills(
                n_rows, n_rows * (deviations is not None), n_rows * (rng is not None)
            )
            if rng is not None:
                rng.standard_normal(out=fills.randoms)
                fills.randoms[:, 0] = rng.random(n_rows)
            if self._run(as_view(rows), most_missing, outputs, fills):
                raise ValueError(TOO_FAR)
            X[indices[cells[0]], cells[1]] = fills.values[cells]
            if deviations is not None:
                deviations[indices[cells[0]], cells[1]] = np.sqrt(fills.variances[cells])

    def _fills(self, n_values: int, n_variances: int, n_randoms: int) -> Fills:
        n_features = len(self.tables.components.origin)
        sizes = (n_values, n_features), (n_variances, n_features), (n_randoms, 1 + n_features)
        return Fills(*(np.empty(size) for size in sizes))

    def _run(self, rows: Array | View, most_missing: int, outputs: Outputs, fills: Fills) -> bool:
        no_weights, components = np.empty((0, strip_rows(FLOAT64))), self.tables.components
        kind = SQUARES if components.form == DIAGONAL else PRODUCTS
        given = rows, no_weights, most_missing, self.tables, self.tails
        found = incomplete_pass(*given, components.means, kind, outputs, fills)
        return found.objective == -np.inf
