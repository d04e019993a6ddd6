"""What a mixture of Gaussians says of rows with gaps: the one place where it is conditioned."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastem._data.arrays import as_view
from fastem._data.block import Block
from fastem._data.missing import incomplete_parts
from fastem._data.validation import TOO_FAR
from fastem._kernels.micro.moments import PRODUCTS, SQUARES
from fastem._kernels.micro.products import in_quads
from fastem._kernels.micro.scores import DIAGONAL, ISOTROPIC, GaussianTables
from fastem._kernels.passes.incomplete import ConditioningTables, Fills, incomplete_pass
from fastem._kernels.passes.mixture import RawMoments
from fastem._kernels.passes.scoring import Outputs
from fastem._kernels.runtime.processor import strip_rows
from fastem._typing import FLOAT64, Array


@dataclass(frozen=True)
class Conditioner:
    marginals: ConditioningTables

    @classmethod
    def of(cls, components: GaussianTables, roots: Array, log_priors: Array, is_even: bool) -> Self:
        """From float64 components that are not whitened, and their shape's `kernel_factors`."""
        n_components, n_features = components.means.shape
        if components.form in (DIAGONAL, ISOTROPIC):
            shape = (n_components, 1, n_features)
            components = components._replace(
                form=DIAGONAL, factors=np.full(shape, components.factors)
            )
            precisions = np.concatenate(
                [np.full(shape, roots**-2), np.full(shape, -np.log(roots))], axis=1
            )
            blocks = np.empty((0, 0, 0, 0))
        else:
            precisions = np.zeros((len(roots), n_features + 1, n_features + 1))
            precisions[:, :-1, :-1] = roots.mT @ roots
            blocks = in_quads(precisions[:, :-1])
        return cls(
            ConditioningTables(
                components, precisions, blocks, log_priors - components.offset, is_even
            )
        )

    def moments(self, block: Block, origins: Array, kind: int) -> RawMoments:
        """As `mixture_pass`."""
        nothing = Outputs.room(0, len(origins), FLOAT64), self._fills(0, 0, 0)
        return incomplete_pass(
            block.strips, block.weights, block.most_missing, self.marginals, origins, kind, *nothing
        )

    def infer(self, X: Array, wanted: str, out: Array) -> bool:
        """Write one field of `Outputs` for the rows that have gaps. Say whether any overflowed."""
        n_components, overflowed = len(self.marginals.priors), False
        for indices, rows, most_missing in incomplete_parts(X, n_components):
            outputs = Outputs.room(len(rows), n_components, FLOAT64, wanted)
            overflowed |= self._run(rows, most_missing, outputs, self._fills(0, 0, 0))
            with np.errstate(over="ignore"):
                out[indices] = getattr(outputs, wanted)
        return overflowed

    def impute(self, X: Array, deviations: Array | None, rng: np.random.Generator | None) -> None:
        """Fill the gaps of X in place with conditional means, or draws if there is an `rng`."""
        outputs = Outputs.room(0, len(self.marginals.priors), FLOAT64)
        for indices, rows, most_missing in incomplete_parts(X):
            n_rows, is_missing = len(rows), np.isnan(rows)
            fills = self._fills(
                n_rows, n_rows * (deviations is not None), n_rows * (rng is not None)
            )
            if rng is not None:
                rng.standard_normal(out=fills.randoms)
                fills.randoms[:, 0] = rng.random(n_rows)
            if self._run(rows, most_missing, outputs, fills):
                raise ValueError(TOO_FAR)
            X[indices] = np.where(is_missing, fills.values, X[indices])
            if deviations is not None:
                deviations[indices] = np.where(is_missing, np.sqrt(fills.variances), 0)

    def _fills(self, n_values: int, n_variances: int, n_randoms: int) -> Fills:
        n_features = len(self.marginals.components.origin)
        sizes = (n_values, n_features), (n_variances, n_features), (n_randoms, 1 + n_features)
        return Fills(*(np.empty(size) for size in sizes))

    def _run(self, rows: Array, most_missing: int, outputs: Outputs, fills: Fills) -> bool:
        no_weights, means = np.empty((0, strip_rows(FLOAT64))), self.marginals.components.means
        kind = SQUARES if self.marginals.components.form == DIAGONAL else PRODUCTS
        found = incomplete_pass(
            as_view(rows), no_weights, most_missing, self.marginals, means, kind, outputs, fills
        )
        return found.objective == -np.inf
