"""Runs a model repository on Triton Inference Server, behind the OpenAI API. `server.start` starts both.

The models for Triton's Python backend are in this package too. One that is never called imports no PyTorch, so this
file imports nothing.
"""

KEY_VARIABLE = "TRT_ATTN_API_KEY"
STOP_SECONDS = 30  # from SIGTERM until whatever is still running is killed
