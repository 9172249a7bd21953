"""The commands that are not steps: `demo`, `doctor`, `kernels` and `bench`."""
