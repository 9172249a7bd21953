"""The commands that are not steps: `serve`, `demo`, `doctor`, `kernels` and `bench`."""
