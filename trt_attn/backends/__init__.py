"""Chooses, sizes and runs tensorrt, ort-cuda and ort-cpu, for `load`, `compare`, `bench` and the server."""
