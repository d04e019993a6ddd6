"""The Gaussian family, by maximum likelihood, MAP and variational Bayes."""
