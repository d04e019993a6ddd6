"""Expectation-maximisation for mixture models, compiled with Numba for multicore CPUs."""

from fastem._estimators.gaussian_mixture import GaussianMixture

__all__ = ["GaussianMixture"]
__version__ = "0.1.0"
