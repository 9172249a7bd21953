"""Skipping denoising steps: which calls belong to one image, and forecasting the outputs of some of them."""
