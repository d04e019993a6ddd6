"""The manual's site: `sphinx-build -W docs docs/_build`."""

import inspect

from sklearn.base import BaseEstimator

import fastem

project, version = "fastem", fastem.__version__
release = version
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]

html_theme = "furo"
html_title = f"fastem {version}"
html_show_copyright = html_copy_source = False

myst_heading_anchors = 3
default_role = "code"  # docstrings put names in single backticks, as Markdown does
smartquotes = False  # docstrings quote code strings, as in default="auto"
# Its page and that of `bootstrap` would be one file where names ignore case.
autosummary_filename_map = {"fastem.Bootstrap": "fastem.Bootstrap-class"}
autodoc_typehints = "none"
numpydoc_show_class_members = False


def own_methods(kind):
    """Those that fastem documents. An estimator hides some, but only once it is an instance."""
    example = kind
    if issubclass(kind, BaseEstimator):
        example = kind(None) if kind is fastem.FamilyMixture else kind()
    return [
        name
        for name, member in inspect.getmembers(kind, inspect.isroutine)
        if not name.startswith("_")
        and hasattr(example, name)
        and str(getattr(member, "__module__", "")).startswith("fastem")
        and inspect.getdoc(member)
    ]


autosummary_context = {
    "own_methods": {
        f"{module.__name__}.{name}": own_methods(kind)
        for module in (fastem, fastem.em)
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if name in module.__all__
    }
}
