"""Fit a Gaussian mixture to the colours of a photograph, and draw what it found."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Ellipse
from sklearn.datasets import load_sample_image

import fastem

photo = load_sample_image("china.jpg")  # by danielbuechele, CC BY 2.0; ships with scikit-learn
pixels = photo.reshape(-1, 3)
model = fastem.GaussianMixture(8, random_state=0).fit(pixels)
palette = model.means_ / 255

figure, (original, painted, colours) = plt.subplots(
    1, 3, figsize=(13, 3.6), width_ratios=(3, 3, 2), layout="constrained"
)
original.imshow(photo)
original.set(title=f"{len(pixels):,} pixels", xticks=[], yticks=[])
painted.imshow(palette[model.predict(pixels)].reshape(photo.shape))
painted.set(title="Each in the mean colour of its component", xticks=[], yticks=[])

some = pixels[::40]
colours.scatter(some[:, 0], some[:, 2], c=some / 255, s=3)
for mean, covariance in zip(model.means_[:, ::2], model.covariances_[:, ::2, ::2], strict=True):
    variances, axes = np.linalg.eigh(covariance)
    angle = np.degrees(np.arctan2(axes[1, 0], axes[0, 0]))
    colours.add_patch(Ellipse(mean, *4 * np.sqrt(variances), angle=angle, fill=False))
colours.set(title="Components, to two deviations", xlabel="red", ylabel="blue")

figure.savefig("photo_colours.png", dpi=110)
print(f"Converged in {model.n_iter_} iterations. Wrote photo_colours.png.")
