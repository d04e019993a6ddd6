"""What `covariance_type` may be: a layout's name, or one of mclust's codes."""

from fastem._models.gaussian.layout import LAYOUTS, Diagonal, Full, Layout, Spherical

# By mclust's codes, and in its order, in which each comes after those that are nested in it.
FAMILIES: dict[str, Layout] = {
    "EII": Spherical("EII"),
    "VII": LAYOUTS["spherical"],
    **{code: Diagonal(code) for code in ("EEI", "VEI", "EVI")},
    "VVI": LAYOUTS["diag"],
    "EEE": LAYOUTS["tied"],
    **{code: Full(code) for code in ("VEE", "EVE", "VVE", "EEV", "VEV", "EVV")},
    "VVV": LAYOUTS["full"],
}
COVARIANCE_TYPES = LAYOUTS | FAMILIES


def unconstrained(covariance_type: str, subject: str) -> Layout:
    """For a `subject` that has a form only for the families that are whole layouts."""
    layout = COVARIANCE_TYPES.get(covariance_type)
    if layout is None or layout.constraint is not None:
        names = ", ".join(f'"{name}" ({each.code})' for name, each in LAYOUTS.items())
        raise ValueError(
            f"{subject} has no form for covariance_type={covariance_type!r}. It takes {names}."
        )
    return layout
