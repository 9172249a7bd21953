"""Build a TensorRT engine into a bundle. Run it on the kind of GPU that will serve it.

Usage: python step2_build.py BUNDLE_FOLDER 512x512..1024x1024
"""

import sys

import trt_attn

bundle, sizes = sys.argv[1:]

# A runtime may reserve memory for the largest call, so cover only what you will send.
engine = trt_attn.build(bundle, size=sizes, batch=1)
print(f"Built {engine}")
