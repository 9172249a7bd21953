"""Choosing, sizing and running `tensorrt`, `ort-cuda` and `ort-cpu`."""
