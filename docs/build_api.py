"""Write api.md from the docstrings: `python docs/build_api.py`."""

import inspect
import re
from pathlib import Path

from sklearn.base import BaseEstimator

import fastem

PAGE = Path(__file__).with_name("api.md")


def call(name, function):
    """The signature, without annotations."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def markdown(docstring):
    """NumPy's sections as lists."""
    summary, *sections = re.split(r"^(\w+)\n-{3,}\n", docstring, flags=re.MULTILINE)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = re.findall(r"^(\S.*)((?:\n .*)*)", body, re.MULTILINE)
        items = [f"- `{head}` {' '.join(text.split())}".rstrip() for head, text in entries]
        parts += [f"*{title}*", "\n".join(items)]
    return "\n\n".join(parts)


def methods(kind):
    # An estimator hides the methods that do not suit it, but only once it is an instance.
    example = kind
    if issubclass(kind, BaseEstimator):
        example = kind(None) if kind is fastem.FamilyMixture else kind()
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        is_ours = getattr(member, "__module__", None) or ""
        is_public = not name.startswith("_") and hasattr(example, name)
        if is_public and is_ours.startswith("fastem") and member.__doc__:
            text = markdown(inspect.getdoc(member)).replace("\n", "\n  ").replace("\n  \n", "\n\n")
            yield f"- {call(name, member)}  \n  {text}"


def entries(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            continue
        yield f"### `{name}`"
        is_class = inspect.isclass(member)
        function = vars(member).get("__init__") if is_class else member
        if function and function.__name__ in ("__init__", name):
            yield call(name, function)
        yield markdown(inspect.getdoc(member))
        if is_class and (listed := list(methods(member))):
            yield from ("*Methods*", "\n".join(listed))


def page():
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`."]
    for module in (fastem, fastem.em, fastem.contracts, fastem.plot):
        parts += [f"## `{module.__name__}`", *entries(module)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
