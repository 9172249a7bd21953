"""Runs in the tests' Python and, through PYTHONPATH, in each one that they start: commands, ranks and Triton's models.

With the collector's defaults, a quarter of a short process that imports PyTorch goes to collecting.
"""

import gc

gc.set_threshold(50_000, 20)
