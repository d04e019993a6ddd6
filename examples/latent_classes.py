"""Latent classes in a simulated table of patients, with text, booleans, numbers and gaps."""

import numpy as np
import pandas as pd

import fastem

rng = np.random.default_rng(0)
group = rng.choice(3, 3000, p=[0.5, 0.3, 0.2])


def answers(categories, chances):
    codes = (rng.random((len(group), 1)) > np.cumsum(chances, axis=1)[group, :-1]).sum(axis=1)
    return pd.Categorical.from_codes(codes, categories)


patients = pd.DataFrame(
    {
        "pain": answers(
            ["none", "mild", "severe"], [[0.8, 0.2, 0], [0.2, 0.7, 0.1], [0.1, 0.2, 0.7]]
        ),
        "smoker": rng.random(len(group)) < np.take([0.1, 0.7, 0.4], group),
        "visits": rng.poisson(np.take([1, 3, 9], group)),
        "age": rng.normal(np.take([35, 50, 70], group), 9).round(),
    }
)
patients.loc[rng.random(len(group)) < 0.1, ["pain", "age"]] = None

template = fastem.LatentClassMixture(columns={"visits": "poisson"}, random_state=0)
model = fastem.MixtureSelector(range(1, 6), estimator=template).fit(patients)
print(model.summary())
fastem.plot.profiles(model)[0].figure.savefig("latent_classes.png", dpi=80)
print("Wrote latent_classes.png.")
