"""The drop-in functions and a user's family, each beside the NumPy that it replaces."""

import warnings

import numpy as np
from scipy.special import logsumexp

import fastem

from .data import clusters


class _BesideNumPy:
    params, param_names = ["fastem", "numpy"], ["library"]
    timeout, number, repeat, rounds, warmup_time = 300, 1, (3, 7, 5.0), 1, 0

    def setup(self, library):
        warnings.simplefilter("ignore")
        self.prepare()
        self.run = getattr(self, f"with_{library}")
        self.run()

    def time_run(self, library):
        self.run()

    def peakmem_run(self, library):
        self.run()


class Responsibilities(_BesideNumPy):
    def prepare(self):
        self.joint = np.random.default_rng(0).normal(-30, 5, (1_000_000, 32))

    def with_fastem(self):
        return fastem.responsibilities(self.joint)

    def with_numpy(self):
        evidence = logsumexp(self.joint, axis=1)
        return np.exp(self.joint - evidence[:, None]), evidence


class WeightedMoments(_BesideNumPy):
    def prepare(self):
        self.X, self.resp = (
            clusters(1_000_000, 16, 32),
            np.random.default_rng(0).random((1_000_000, 32)),
        )

    def with_fastem(self):
        return fastem.weighted_moments(self.X, self.resp)

    def with_numpy(self):
        counts, covariances = self.resp.sum(axis=0), []
        means = self.resp.T @ self.X / counts[:, None]
        for k, mean in enumerate(means):
            errors = self.X - mean
            covariances.append((self.resp[:, k] * errors.T) @ errors / counts[k])
        return counts, means, np.array(covariances)


def log_density(x, k, params):
    total = params[1][k]
    for j in range(len(x)):
        total += x[j] * params[0][k, j]
    return total


def statistics(x, out):
    for j in range(len(x)):
        out[j] = x[j]


def m_step(counts, averages, params):
    chances = averages.clip(1e-6, 1 - 1e-6)
    return np.log(chances / (1 - chances)), np.log(1 - chances).sum(axis=1)


class BernoulliMixture(_BesideNumPy):
    """Twenty iterations from the same labels."""

    def prepare(self):
        self.X = clusters(200_000, 64, 12, "float32", separation=6) > 0
        self.labels = np.arange(len(self.X)) % 12

    def with_fastem(self):
        family = fastem.Family(log_density, statistics, 64, m_step)
        model = fastem.FamilyMixture(family, 12, init_params=self.labels, max_iter=20, tol=0)
        return model.fit(self.X).lower_bound_

    def with_numpy(self):
        X, resp = self.X.astype(float), np.eye(12)[self.labels].T.copy()
        for _ in range(20):
            counts = resp.sum(axis=1)
            log_odds, log_all_off = m_step(counts, resp @ X / counts[:, None], None)
            resp = log_odds @ X.T
            resp += (log_all_off + np.log(counts / len(X)))[:, None]
            best = resp.max(axis=0)
            resp -= best
            np.exp(resp, out=resp)
            mass = resp.sum(axis=0)
            resp /= mass
            bound = (best + np.log(mass)).mean()
        return bound

    def track_score(self, library):
        return self.run()

    track_score.unit = "score"
