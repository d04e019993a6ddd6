"""Converged fits of Student-t's and of latent classes."""

import fastem

from .common import _Fit
from .data import answers, heavy_tails
from .workloads import CLASS_SIZES, STUDENT_SIZES


class Students(_Fit):
    params, param_names = [STUDENT_SIZES], ["rows, features, components, df"]

    def prepare(self, size):
        return fastem.StudentMixture(size[2], random_state=0), heavy_tails(*size)


class LatentClasses(_Fit):
    params, param_names = [CLASS_SIZES], ["rows, columns, classes, levels"]

    def prepare(self, size):
        return fastem.LatentClassMixture(size[2], "categorical", random_state=0), answers(*size)
