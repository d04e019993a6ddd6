"""How any model is fitted: the loop, the driver around it, and stepwise EM."""
