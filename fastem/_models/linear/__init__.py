"""Linear models: x = mean + A s + noise, for several kinds of sources s."""
