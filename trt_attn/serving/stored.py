"""Where a model on Triton's Python backend finds its files.

Under `serve`, Triton sees only a stub of each version. It loads a version again whenever a file's status changes, as
it does when a later version links to that file.
"""

import json
from contextlib import ExitStack
from pathlib import Path

from trt_attn import staging

STUB = "stored.json"  # in a stub: the real folders, as `own` and `weights`
ON_DEMAND = "on_demand"  # a parameter of `transformer`: load the weights only if a client calls it


class StoredVersion:
    """A model's version folder, and the one with its weights. `prune` leaves both alone until `close`."""

    def __init__(self, arguments: dict[str, str], weights_model: str | None = None) -> None:
        """`arguments` are Triton's. `weights_model` names the model that has the weights, if it is another."""
        self.own = self.weights = Path(arguments["model_repository"], arguments["model_version"])
        if (stub := self.own / STUB).is_file():
            folders = json.loads(stub.read_bytes())
            self.own, self.weights = Path(folders["own"]), Path(folders["weights"])
        elif weights_model:
            from trt_attn.formats.repository import weights_version

            repository = self.own.parent.parent
            self.weights = repository / weights_model / str(weights_version(repository, int(self.own.name)))
        with ExitStack() as locks:
            for folder in (self.own, self.weights):
                locks.enter_context(staging.in_use(folder))
            self.close = locks.pop_all().close
