"""Short ways to call the Gaussian passes."""

from fastem._models.gaussian.components import Gaussians
from fastem._models.gaussian.family import Gaussian
from fastem._models.gaussian.floor import Floor
from fastem._models.gaussian.layout import LAYOUTS
from fastem._models.mixture import MixtureParams, pruned_e_step


def from_factors(shape, weights, means, factors):
    return MixtureParams(weights, Gaussians(LAYOUTS[shape], means, factors))


def e_step(params, block):
    floor = Floor(params.components.layout, block.dtype, 0.0)
    return pruned_e_step(Gaussian(floor), params, block)
