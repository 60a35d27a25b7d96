"""Training of one config into a run directory, and the commands that use a trained run."""
