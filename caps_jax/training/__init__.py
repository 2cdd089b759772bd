"""The config, the step, the loop and the run folder."""
