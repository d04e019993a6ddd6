"""The density of a new row, averaged over a variational posterior: a mixture of Student-t's.

Bishop (2006), "Pattern Recognition and Machine Learning", section 10.2.3. Each Wishart term of a
precision gives one Student-t, so a diagonal component is a product of one for each feature.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import gammaln, logsumexp

from fastem._data.missing import incomplete_parts
from fastem._kernels.micro.scores import DIAGONAL
from fastem._kernels.micro.stages import Scorer
from fastem._kernels.micro.student import score_student_product, student_scorer
from fastem._models.family import Components
from fastem._models.gaussian.bayesian import Posterior
from fastem._models.mixture import MixtureParams
from fastem._typing import Array


@dataclass(frozen=True)
class Predictive(Components):
    """log p(x | k) = constant − exponent Σ log(1 + scale d²), summed over the Wishart terms.

    d² is the squared distance under the posterior's expected precision.
    """

    posterior: Posterior

    @property
    def n_features(self) -> int:
        return self.posterior.n_features

    @property
    def n_parameters(self) -> int:
        return self.posterior.n_parameters

    def scorer(self, log_weights: Array, cutoffs: Array) -> Scorer:
        zeros = np.zeros_like(cutoffs)
        distances = self.posterior.tables(zeros, cutoffs)._replace(offset=0.0, constants=zeros)
        constants, exponents, scales = self._terms(np.array(self.n_features))
        # The Gaussian scores are minus half of each squared distance.
        found = student_scorer(distances, log_weights + constants, exponents, 2 * scales)
        return found._replace(score=score_student_product) if distances.form == DIAGONAL else found

    def infer_incomplete(
        self, mixture: Any, X: Array, wanted: str, cutoff: float, out: Array
    ) -> bool:
        """A marginal has the same degrees of freedom, and the Gaussian marginal's distances."""
        posterior = self.posterior
        conditioner = posterior.conditioner(mixture.log_weights, -np.inf)
        for indices, rows, most_missing in incomplete_parts(X, len(posterior.means)):
            n_missing = np.isnan(rows).sum(axis=1, keepdims=True)
            constants, exponents, scales = self._terms(self.n_features - n_missing)
            distances, normalisers = conditioner.distances(rows, most_missing)
            if posterior.layout.score_form == DIAGONAL:
                each = zip(posterior.means, posterior.factors, scales, strict=True)
                logs = np.transpose(
                    [
                        np.nansum(np.log1p(scale * ((rows - mean) * factor) ** 2), axis=1)
                        for mean, factor, scale in each
                    ]
                )
            else:
                logs = np.log1p(scales * distances)
            constants += normalisers - n_missing * math.log(2 * math.pi) / 2
            scores = np.where(n_missing < self.n_features, constants - exponents * logs, 0)
            out[indices] = logsumexp(mixture.log_weights + scores, axis=1)
        return False

    def _terms(self, n_observed: Array) -> tuple[Array, Array, Array]:
        """The constants, exponents and scales for rows with this many values."""
        found, layout = self.posterior.distribution, self.posterior.layout
        size, repeats, _ = layout.wishart_terms(self.n_features)
        is_product = layout.score_form == DIAGONAL
        n_terms, features_each = (
            (n_observed, np.array(1)) if is_product else (np.array(1), n_observed)
        )
        dof = repeats * found.dof - size + 1
        exponents = (dof + features_each) / 2 * np.ones(len(found.means))
        scales = found.mean_precision / (found.mean_precision + 1) / (repeats * found.dof)
        constants = (
            n_terms * (gammaln(exponents) - gammaln(dof / 2))
            + n_observed / 2 * np.log(scales / math.pi)
            + layout.log_determinants(self.posterior.factors, self.n_features)
        )
        return constants, exponents, scales


def predictive_mixture(params: MixtureParams[Posterior]) -> MixtureParams[Predictive]:
    return MixtureParams(params.weights, Predictive(params.components))
