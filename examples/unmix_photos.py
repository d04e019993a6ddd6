"""Separate photographs from noisy blends of them, by independent factor analysis."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.decomposition import FastICA

import fastem

# By danielbuechele and vultilion, CC BY 2.0. Both ship with scikit-learn.
china, flower = (load_sample_image(name).mean(axis=2) for name in ("china.jpg", "flower.jpg"))
photos = np.stack([china[:320, :320], flower[80:400, 160:480], china[100:420, 320:]], axis=2)
photos = (photos - photos.mean(axis=(0, 1))) / photos.std(axis=(0, 1))

rng = np.random.default_rng(0)
blends = photos @ rng.uniform(0.1, 1, (3, 6)) + 0.02 * rng.standard_normal((320, 320, 6))

# Brightness is far from independent between photographs, but edges are nearly so. The blending is
# linear, so edges are blended by the same matrix.
edges = np.diff(blends, axis=1).reshape(-1, 6)
model = fastem.IndependentFactorAnalysis(3, random_state=0).fit(edges)


def unmix(mixing):
    """The sources in the photographs' order and sign, and their correlations with them."""
    found = blends.reshape(-1, 6) @ np.linalg.pinv(mixing).T
    match = np.corrcoef(photos.reshape(-1, 3).T, found.T)[:3, 3:]
    order = np.abs(match).argmax(axis=1)
    best = match[range(3), order]
    return (found[:, order] * np.sign(best)).reshape(photos.shape), np.abs(best)


unmixed, correlations = unmix(model.mixing_)
rival = unmix(FastICA(3, random_state=0).fit(edges).mixing_)[1]
print(f"Correlations with the photographs: {correlations.round(4)}; FastICA's {rival.round(4)}.")

figure, axes = plt.subplots(2, 4, figsize=(11, 5.6), layout="constrained")
for i in range(3):
    for ax, images, title in ((axes[0, i], blends, "Blend"), (axes[1, i], unmixed, "Recovered")):
        ax.imshow(images[..., i], cmap="gray")
        ax.set(title=f"{title} {i + 1}", xticks=[], yticks=[])
fastem.plot.bound(model, ax=axes[0, 3]).set(title="Log-likelihood a row")
fastem.plot.sources(model, ax=axes[1, 3]).set(
    title="Edges' densities", yscale="log", ylim=(1e-3, None), xlim=(-8, 8)
)
figure.savefig("unmix_photos.png", dpi=90)
print("Wrote unmix_photos.png.")
