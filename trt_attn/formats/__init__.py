"""The files that users keep: bundles, their engines, captured inputs and model repositories."""
