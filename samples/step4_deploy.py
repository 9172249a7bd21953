"""Deploy a bundle, start the server on it, and ask it for image.png. The client needs `pip install openai`.

Usage: python step4_deploy.py BUNDLE_FOLDER REPOSITORY_FOLDER "a lighthouse at dusk" 1024x1024
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

import trt_attn

bundle, output, prompt, size = sys.argv[1:]

# The Python backend runs on any machine, and uses the bundle's engine where it can.
repository = trt_attn.deploy(bundle, output, backend="python")
with trt_attn.serve(repository, http_port=0, grpc_port=0, metrics_port=0, api_port=0) as server:
    client = OpenAI(base_url=f"http://{server.api}/v1", api_key=os.environ.get("TRT_ATTN_API_KEY", "none"))
    answer = client.images.generate(prompt=prompt, size=size, extra_body={"steps": 28, "seed": 0})
Path("image.png").write_bytes(base64.b64decode(answer.data[0].b64_json))
