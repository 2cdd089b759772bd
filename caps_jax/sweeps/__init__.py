"""Many runs, a device each: which they are, running them, and what they show."""
