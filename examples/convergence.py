"""The bound against passes over the data, for plain EM and for the two ways of speeding it up.

The data are Hasselblad's (1969) counts of death notices in a day, and the model is two Poissons.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import fastem

NOTICES = np.repeat(np.arange(10), [162, 267, 271, 185, 111, 61, 27, 8, 3, 1])


class Poissons(fastem.em.Model):
    n_passes = 0  # only for the picture

    def initialize(self, data, rng):
        return np.full(2, 0.5), np.array([1.0, 3.0])

    def e_step(self, params, block):
        self.n_passes += 1
        weights, rates = params
        log_joint = np.log(weights) + stats.poisson.logpmf(block.X[:, None], rates)
        resp, evidence = fastem.responsibilities(log_joint)
        resp *= block.weights[:, None]
        return fastem.em.Statistics(
            objective=block.weights @ evidence, n=resp.sum(axis=0), x=block.X @ resp
        )

    def m_step(self, params, sums):
        return sums.n / sums.n.sum(), sums.x / sums.n


class NaturalPoissons(Poissons):
    def natural(self, params):
        weights, rates = params
        return fastem.em.Statistics(n=np.log(weights) - rates, x=np.log(rates))


def trace(model, accelerate):
    """The passes made, and the bound reached, at each iteration."""
    passes = []
    options = {"tol": 1e-12, "accelerate": accelerate, "max_iter": 5000}
    result = fastem.em.fit(
        model, NOTICES, callback=lambda step: passes.append(model.n_passes), **options
    )
    return passes, len(NOTICES) * np.array(result.bounds)


if __name__ == "__main__":
    traces = {
        "plain EM": trace(Poissons(), False),
        "SQUAREM": trace(Poissons(), True),
        "quasi-Newton": trace(NaturalPoissons(), True),
    }
    best = max(bounds[-1] for _, bounds in traces.values())
    figure, axis = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for name, (passes, bounds) in traces.items():
        axis.loglog(passes, np.maximum(best - bounds, 1e-9), label=name)
    axis.set(xlabel="passes over the data", ylabel="nats below the optimum", ylim=(1e-6, None))
    axis.legend()
    figure.savefig("convergence.png", dpi=90)
    print(
        *(f"{name}: {each[0][-1]} passes." for name, each in traces.items()),
        "Wrote convergence.png.",
    )
