"""The folder that Triton polls: stand-ins for the repository's versions, under configurations of `serve`'s own.

So `serve` decides when each model changes version, and never writes to the repository.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trt_attn.formats import model_config
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.repository import CONFIG, MODELS, TRANSFORMER, versions
from trt_attn.serving.stored import STUB
from trt_attn.staging import PREFIX

_LINK = "repository"  # beside the folder. Triton's Python starts in the C locale, so its paths are relative and ASCII.


class Mirror:
    def __init__(self, repository: Path, scratch: Path) -> None:
        self.repository = repository.resolve()
        self.folder = scratch / "models"
        self._spare = scratch / "spare"
        self.folder.mkdir()
        self._spare.mkdir()
        (scratch / _LINK).symlink_to(self.repository)

    def link_others(self) -> None:
        """Link the plugin library and any models that the user added, which Triton then follows by itself."""
        wanted = {entry.name for entry in self.repository.iterdir() if not entry.name.startswith(PREFIX)} - {*MODELS}
        linked = {entry.name for entry in self.folder.iterdir()} - {*MODELS}
        for name in wanted - linked:
            (self.folder / name).symlink_to(self.repository / name)
        for name in linked - wanted:
            (self.folder / name).unlink()

    def show(self, model: str, version: int, source: int, config: ModelConfig) -> None:
        """Have Triton serve only `version` of the model, from the folder numbered `source` in the repository."""
        is_new = not (self.folder / model).exists()
        target = (self._spare if is_new else self.folder) / model
        target.mkdir(exist_ok=True)
        if not (target / str(version)).exists():
            (target / str(version)).unlink(missing_ok=True)
            self._stand_in(model, version, source, config.backend).rename(target / str(version))
        (self._spare / CONFIG).write_text(model_config.as_text(model_config.pinned(config, [version])))
        (self._spare / CONFIG).replace(target / CONFIG)
        if is_new:
            target.rename(self.folder / model)
        broken_links = [entry for entry in target.glob("*") if not entry.exists()]
        for link in broken_links:  # Triton ignores a model that has a broken link.
            link.unlink()

    def _stand_in(self, model: str, version: int, source: int, backend: str) -> Path:
        """A stub for a Python model, and a link for any other."""
        stand_in, real = self._spare / "version", self.repository / model / str(source)
        if backend != "python":
            stand_in.symlink_to(real)
            return stand_in
        code = (real / "model.py").read_bytes()
        stand_in.mkdir()
        (stand_in / "model.py").write_bytes(code)
        (stand_in / "__pycache__").touch()  # Triton would take new bytecode for a change.
        folders = {"own": f"../{_LINK}/{model}/{source}", "weights": f"../{_LINK}/{TRANSFORMER}/{version}"}
        (stand_in / STUB).write_text(json.dumps(folders))
        return stand_in

    def hide(self, model: str) -> None:
        """Remove `model`. Triton then takes no more requests for it, and unloads it after the last."""
        self._remove(self.folder / model)

    @contextmanager
    def listing(self, model: str) -> Iterator[None]:
        """Triton's index lists a model only while it has a folder, so give a hidden model an empty one meanwhile."""
        folder = self.folder / model
        is_hidden = not folder.exists()
        folder.mkdir(exist_ok=True)
        try:
            yield
        finally:
            if is_hidden:
                folder.rmdir()

    def prune(self, model: str, kept: int) -> None:
        """Remove the stand-in of every version but `kept`."""
        for version in {*versions(self.folder / model)} - {kept}:
            self._remove(self.folder / model / str(version))

    def _remove(self, entry: Path) -> None:
        if entry.is_symlink():
            entry.unlink()
        elif entry.exists():
            shutil.rmtree(entry.rename(self._spare / "removed"))
