"""How far bursts of 46 MiB edits raise the memory of `trt-attn serve`, with Triton and its models.

Usage, from the repository's root: python -m benchmarks.serving_uploads [--clients 1 10 100]

The model is the demo's, as a Kontext pipeline. A small edit is the peer: it shows what the model itself takes.
It exits with status 1 if the target is missed.
"""

import argparse
import base64
import http.client
import io
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import psutil
import torch
from PIL import Image

from benchmarks.serving_api import command_line_server, prepare, spread

MOST_GROWTH_BYTES = 10**9
FIELDS = {"prompt": "a red circle", "size": "64x64", "steps": 1}


class Edit(NamedTuple):
    content_type: str
    body: bytes


def noise_png(side: int) -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def as_form(png: bytes) -> Edit:
    parts = {f'"{name}"': str(value).encode() for name, value in FIELDS.items()} | {'"image"; filename="a.png"': png}
    part = b"--boundary\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n"
    body = b"".join(part % (name.encode(), content) for name, content in parts.items())
    return Edit("multipart/form-data; boundary=boundary", body + b"--boundary--\r\n")


def as_json(png: bytes) -> Edit:
    images = [{"image_url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}]
    return Edit("application/json", json.dumps(FIELDS | {"images": images}).encode())


def send(server: SimpleNamespace, edit: Edit) -> tuple[int, float]:
    """The status, and the seconds from the body's last byte to the answer."""
    with closing(http.client.HTTPConnection(server.api, timeout=600)) as connection:
        connection.request("POST", "/v1/images/edits", edit.body, {"Content-Type": edit.content_type})
        start = time.perf_counter()
        return connection.getresponse().status, time.perf_counter() - start


def resident_bytes(processes: list[psutil.Process]) -> np.ndarray:
    """Of the API's process, and of all together. Memory that processes share counts once for each."""
    sizes = [process.memory_info().rss for process in processes]
    return np.array([sizes[0], sum(sizes)])


def burst(server: SimpleNamespace, edit: Edit, clients: int, processes: list[psutil.Process], idle: np.ndarray) -> bool:
    """Each client sends twice, so that uploads also arrive while earlier ones are decoded and drawn."""
    peak = idle
    with ThreadPoolExecutor(clients) as pool:
        requests = [pool.submit(send, server, edit) for _ in range(2 * clients)]
        while wait(requests, timeout=0.01).not_done:
            peak = np.maximum(peak, resident_bytes(processes))
    answers = [request.result() for request in requests]
    statuses, (api_growth, growth) = Counter(status for status, _ in answers), peak - idle
    refusals = [seconds for status, seconds in answers if status == HTTPStatus.TOO_MANY_REQUESTS]
    print(
        f"{clients} x {len(edit.body) / 2**20:.1f} MiB as {edit.content_type.partition(';')[0]}: "
        f"+{growth / 1e6:.0f} MB in all, +{api_growth / 1e6:.0f} MB in the API; {dict(statuses)}",
        f"429 after: {spread(refusals)}" if refusals else "",
    )
    is_served = HTTPStatus.OK in statuses and statuses.keys() <= {HTTPStatus.OK, HTTPStatus.TOO_MANY_REQUESTS}
    return is_served and growth <= MOST_GROWTH_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 10, 100])
    options = parser.parse_args()
    torch.set_num_threads(1)
    small, large = as_form(noise_png(256)), [as_form(noise_png(4008)), as_json(noise_png(3470))]
    with tempfile.TemporaryDirectory() as scratch:
        repository = prepare(Path(scratch), max_queue=64).repository
        with command_line_server(repository) as server:
            processes = [front := psutil.Process(server.process.pid), *front.children(recursive=True)]
            idle = resident_bytes(processes)
            print(f"Before any request: {idle[1] / 1e6:.0f} MB in all, {idle[0] / 1e6:.0f} MB in the API.")
            met = [burst(server, small, 1, processes, idle)]
            met += [burst(server, edit, clients, processes, idle) for edit in large for clients in options.clients]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
