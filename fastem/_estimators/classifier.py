"""`MixtureClassifier`."""

import functools
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning

from fastem._data.block import KNOWN
from fastem._data.coding import Coder, Coding
from fastem._data.in_memory import InMemory
from fastem._data.opening import refuse_chunks
from fastem._data.targets import read_classes
from fastem._data.thinning import merged
from fastem._data.validation import check_mixing_weights
from fastem._engine import driver
from fastem._engine.loop import Loop
from fastem._engine.protocol import given
from fastem._errors import collected_warnings, warn
from fastem._estimators import inputs
from fastem._estimators.base import Attributes, Estimator
from fastem._estimators.copies import check_mixture
from fastem._estimators.density import DensityEstimator
from fastem._estimators.gaussian_mixture import GaussianMixture
from fastem._estimators.randomness import seeded
from fastem._estimators.selector import EdgeWarning, MixtureSelector
from fastem._estimators.sklearn_private import as_for_mixtures, check_arguments, constrained
from fastem._models.classes import Classes, ClassParams, of_class
from fastem._typing import FLOAT64, Array, Seed

_USUAL_SIZES = 1, 2, 3, 4, 5  # as in mclust
_LOOP = Loop(2000, "auto", accelerate=False)


@constrained(estimator=[BaseEstimator, None], **as_for_mixtures("random_state"))
class MixtureClassifier(Estimator, ClassifierMixin, BaseEstimator):
    """A classifier that has a mixture for each class, and applies Bayes' rule.

    Fraley and Raftery (2002), "Model-based clustering, discriminant analysis, and density
    estimation". It takes missing values if the mixture does, and learns from unlabelled rows too.

    Parameters
    ----------
    estimator : any of fastem's mixtures, or a `MixtureSelector`, optional
        Each class gets a copy. By default a selector chooses among 1 to 5 Gaussians of any family.
    random_state : int or RandomState, optional
        The seed of every class's fit. By default it is that of `estimator`.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The class labels, sorted.
    class_prior_ : array of shape (n_classes,)
        Each class's share of the weight. Assign others to change the priors.
    estimators_ : list
        Each class's mixture. If `estimator` is a selector, it is the one that was chosen.
    n_features_in_, feature_names_in_
        As for `GaussianMixture`.
    """

    classes_: Array
    class_prior_: Array
    estimators_: list[DensityEstimator]
    n_features_in_: int

    _parameter_attributes = "estimators_", "class_prior_", "classes_"
    _other_attributes = ()

    def __init__(
        self, estimator: BaseEstimator | None = None, *, random_state: Seed = None
    ) -> None:
        self.estimator = estimator
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> Self:  # type: ignore[override]
        """Fit each class's mixture. A row of weight w counts as w copies of the row.

        `y` has numbers or text. A row is unlabelled if it has −1, or a null in a series or among
        text; but if there are only −1 and 1, those are two classes.
        """
        check_arguments(self)
        template = self._template()
        refuse_chunks(X, "MixtureClassifier.fit")
        rows, head = inputs.rows_to_fit(X, sample_weight, self._demands(2))
        classes, known = read_classes(y, rows.n_rows, rows.relative_weights)
        rows, columns = rows.with_extra(KNOWN, known), inputs.column_attributes(head)
        seed = template._seed if isinstance(template, MixtureSelector) else template.random_state
        seed = seed if self.random_state is None else self.random_state
        with seeded(seed) as rng:
            fit_each = functools.partial(_fit_each, template, classes, columns, rng)
            mixtures, priors = fit_each(rows)
            if (is_unknown := (known < 0) & (rows.weights > 0)).any():
                # A few labelled rows cannot say how many components a class needs, nor where.
                mixtures, priors = _with_unlabelled(mixtures, priors, rows, columns, rng)
                guessed = known.copy()
                joint = _log_joint(mixtures, priors, rows.X[is_unknown])
                guessed[is_unknown] = joint.argmax(axis=1)
                mixtures, priors = fit_each(rows.with_extra(KNOWN, guessed))
                mixtures, priors = _with_unlabelled(mixtures, priors, rows, columns, rng)
        found = {"estimators_": mixtures, "class_prior_": priors, "classes_": classes}
        return self._adopt(columns | found)

    def predict(self, X: Any) -> Array:
        """The most probable class for each row."""
        return self._by_chunk(_predict, X)

    def predict_proba(self, X: Any) -> Array:
        """Each class's posterior probability for each row."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, computed so that it does not underflow."""
        return self._by_chunk(_log_posterior, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _template(self) -> Estimator:
        if self.estimator is None:
            return MixtureSelector(_USUAL_SIZES, verbose=False)
        mixture = getattr(self.estimator, "estimator", self.estimator)
        if isinstance(mixture, GaussianMixture) and mixture._has_own_box and mixture.background:
            raise ValueError(
                "With background=True each class would have a density of its own for far rows, and "
                "the narrowest would win them all. Give background a number."
            )
        if not isinstance(self.estimator, MixtureSelector):
            return check_mixture(self.estimator, "estimator")
        check_arguments(self.estimator)
        return self.estimator

    @property
    def _takes_missing(self) -> bool:
        return getattr(self.estimator, "_takes_missing", True)

    def _coder(self, is_going_on: bool) -> Coder | None:
        return self._template()._coder(False)

    def _coding(self) -> Coding | None:
        return self.estimators_[0]._coding()

    def _width(self) -> int:
        return self.n_features_in_

    def _facts(self, X: Any, sample_weight: ArrayLike | None) -> Attributes:
        return {"classes": len(self.classes_), "features": self.n_features_in_}

    def _profile(self) -> dict[str, Array]:
        kinds = [each._kind() for each in self.estimators_]
        found = {"prior": np.asarray(self.class_prior_)}
        for name in kinds[0]:
            found[name] = np.array([kind[name] for kind in kinds])
        profiles = [each._profile() for each in self.estimators_]
        if "means" in profiles[0]:
            means = [np.average(each["means"], 0, each["weights"]) for each in profiles]
            found["means"] = np.array(means)
        return found


def _fit_each(
    template: Estimator,
    classes: Array,
    columns: Attributes,
    rng: np.random.RandomState,
    rows: InMemory,
) -> tuple[list[DensityEstimator], Array]:
    """Each class's mixture of its labelled rows, and its prior."""
    mixtures, weights = [], []
    for label, name in enumerate(classes.tolist()):
        model = clone(template).set_params(random_state=rng.randint(2**31))
        try:
            with collected_warnings() as warnings:
                own = _own_rows(rows, label, model, columns)
                model._fit_to(own, columns)
        except ValueError as error:
            raise ValueError(f"Class {name!r}: {error}") from error
        for message, category in warnings:
            # A class may well need the most components that are tried by default.
            if not (category is EdgeWarning and model.n_components == _USUAL_SIZES):
                warn(f"Class {name!r}: {message}", category)
        mixtures.append(getattr(model, "best_estimator_", model))
        weights.append(own.total_weight)
    return mixtures, np.divide(weights, sum(weights))


def _own_rows(rows: InMemory, label: int, model: Estimator, columns: Attributes) -> InMemory:
    """A class's rows, with statistics of their own but for the grids, which all the rows show.

    So a feature that is constant in one class is still as uncertain as its rounding.
    """
    some = merged(of_class(rows, label), 1)  # so that weights and copies give the same fit
    has_missing = rows.has_missing and bool(np.isnan(some.X).any())
    own = InMemory.of(some.X, some.weights, rows.dtype, has_missing, rows.coding)
    if own.n_rows < model._min_rows() and own.total_weight < 2 * own.row_weight:
        raise ValueError("It has 1 sample, which shows no spread. Drop it, or join it to another.")
    advice = "Label some rows of this class that have one, or join the class to another."
    names = columns.get("feature_names_in_")
    inputs.refuse_unobserved(own.statistics.counts == 0, names, own, advice)
    scale = own.statistics.scale._replace(step=rows.statistics.scale.step)
    own = own.with_statistics(replace(own.statistics, estimate=scale))
    model._check(own)
    return own.widened() if model._always_float64 else own


def _with_unlabelled(
    mixtures: list[DensityEstimator],
    priors: Array,
    rows: InMemory,
    columns: Attributes,
    rng: np.random.RandomState,
) -> tuple[list[DensityEstimator], Array]:
    """EM on all the rows, from these mixtures. Floors and priors follow the labelled ones."""
    rows = rows.widened()
    parts = [_own_rows(rows, label, each, columns) for label, each in enumerate(mixtures)]
    models = [each._model(own) for each, own in zip(mixtures, parts, strict=True)]
    start = ClassParams(priors, [each._resume(rows) for each in mixtures])
    result = driver.fit(
        driver.Plan(lambda _: Classes(models), [given(start)], _LOOP), rows, rng
    ).result
    if not result.converged:
        warn("EM on the unlabelled rows did not converge.", ConvergenceWarning)
    found = [
        clone(each)._adopt(columns | each._export(model, params, FLOAT64))
        for each, model, params in zip(mixtures, models, result.params.mixtures, strict=True)
    ]
    return found, result.params.priors


def _log_joint(mixtures: list[DensityEstimator], priors: Array, table: Array) -> Array:
    # With each class's column in one run, NumPy sums across the few classes many times faster.
    joint = np.array([each._infer_table(table, "evidence") for each in mixtures]).T
    with np.errstate(divide="ignore"):
        return joint + np.log(priors)


def _log_posterior(model: MixtureClassifier, X: Any) -> Array:
    table = model._checked_table(X)[0]
    priors = check_mixing_weights(model.class_prior_, len(model.estimators_))
    joint = _log_joint(model.estimators_, priors, table)
    if np.isneginf(joint.max(axis=1)).any():
        raise ValueError("A row of X has no density in any class, or is too far from all to tell.")
    return np.ascontiguousarray(log_softmax(joint, axis=1))


def _predict(model: MixtureClassifier, X: Any) -> Array:
    places = _log_posterior(model, X).argmax(axis=1)
    return model.classes_[places]
