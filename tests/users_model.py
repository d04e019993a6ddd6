"""A small model for `em.fit`, written as a user would, and rows for it."""

import numpy as np
from scipy import stats

from fastem import em, responsibilities

TRUTH = np.array([0.0, 6, 30, 36])
X = np.repeat(TRUTH, 100) + np.random.default_rng(0).normal(size=400)


class Means(em.Model):
    """Four unit Gaussians of equal weight."""

    def initialize(self, data, rng):
        return rng.choice(data.X, 4)

    def e_step(self, params, block, temperature=1):
        resp, evidence = responsibilities(stats.norm.logpdf(block.X[:, None], params), temperature)
        resp *= block.weights[:, None]
        return em.Statistics(
            objective=block.weights @ evidence, n=resp.sum(axis=0), x=block.X @ resp
        )

    def m_step(self, params, sums):
        return sums.x / sums.n


def altered(**methods):
    return type("Altered", (Means,), methods)()
