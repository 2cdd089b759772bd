"""Plans a run, compiles its step, and takes it from its first checkpoint to its result."""
