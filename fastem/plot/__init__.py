"""Pictures of fitted models. Each function draws on `ax`, or the current Axes, and returns it.

They need matplotlib, which the `plot` extra installs. `features` are columns, by number or by name,
and the other columns are integrated out.
"""

from fastem.plot._components import components, pairs, uncertainty
from fastem.plot._densities import density, sources
from fastem.plot._fits import bound, selection
from fastem.plot._profiles import profiles

__all__ = [
    "bound",
    "components",
    "density",
    "pairs",
    "profiles",
    "selection",
    "sources",
    "uncertainty",
]
