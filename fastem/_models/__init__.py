"""The mathematics: each model's parameters, start, E-step and M-step."""
