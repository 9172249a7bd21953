"""`make gpu-check`: every kernel variant checked and timed on a real GPU, within minutes, from a bare working tree."""
