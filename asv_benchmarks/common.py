"""The three measurements that every fit gets."""

import warnings

from sklearn.exceptions import ConvergenceWarning


class _Fit:
    """Subclasses give `prepare`, which returns an estimator and its data."""

    timeout = 300
    number, repeat, rounds, warmup_time = 1, (3, 7, 5.0), 1, 0

    def setup(self, *params):
        warnings.simplefilter("ignore", ConvergenceWarning)
        self.model, self.X = self.prepare(*params)
        self.model.fit(self.X)  # loads the compiled kernels

    def time_fit(self, *params):
        self.model.fit(self.X)

    def peakmem_fit(self, *params):
        self.model.fit(self.X)

    def track_score(self, *params):
        """The likelihood reached, or minus the inertia: a faster fit must not be a worse one."""
        return self.model.score(self.X)

    track_score.unit = "score"
