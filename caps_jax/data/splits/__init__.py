"""Makes the splits that a source lacks, and checks that none leaks."""
