"""Every way in which a fit can start. Their constants are in `fastem._policy`."""
