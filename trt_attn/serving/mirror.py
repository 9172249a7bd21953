"""The folder that Triton polls: links to the repository's versions, under configurations of `serve`'s own.

So `serve` decides when each model changes version, and never writes to the repository.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trt_attn.formats import model_config
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.repository import CONFIG, MODELS, versions
from trt_attn.staging import PREFIX


class Mirror:
    def __init__(self, repository: Path, scratch: Path) -> None:
        self.repository = repository.resolve()
        self.folder = scratch / "models"
        self._spare = scratch / "spare"
        self.folder.mkdir()
        self._spare.mkdir()

    def link_others(self) -> None:
        """Link the plugin library and any models that the user added, which Triton then follows by itself."""
        wanted = {entry.name for entry in self.repository.iterdir() if not entry.name.startswith(PREFIX)} - {*MODELS}
        linked = {entry.name for entry in self.folder.iterdir()} - {*MODELS}
        for name in wanted - linked:
            (self.folder / name).symlink_to(self.repository / name)
        for name in linked - wanted:
            (self.folder / name).unlink()

    def show(self, model: str, sources: Mapping[int, int], config: ModelConfig) -> None:
        """Have Triton serve only the versions in `sources`, which maps each to its folder in the repository."""
        is_new = not (self.folder / model).exists()
        target = (self._spare if is_new else self.folder) / model
        target.mkdir(exist_ok=True)
        for version, source in sources.items():
            self._link(target / str(version), self.repository / model / str(source))
        (self._spare / CONFIG).write_text(model_config.as_text(model_config.pinned(config, sources)))
        (self._spare / CONFIG).replace(target / CONFIG)
        if is_new:
            target.rename(self.folder / model)
        broken_links = [entry for entry in target.glob("*") if not entry.exists()]
        for link in broken_links:  # Triton ignores a model that has a broken link.
            link.unlink()

    def add_files(self, model: str, version: int) -> None:
        """Link a version's files for another model to read. Triton loads only the versions that `show` names."""
        self._link(self.folder / model / str(version), self.repository / model / str(version))

    def _link(self, link: Path, source: Path) -> None:
        if not link.is_symlink() or link.readlink() != source:
            (self._spare / "link").symlink_to(source)
            (self._spare / "link").replace(link)

    def hide(self, model: str) -> None:
        """Remove `model`. Triton then takes no more requests for it, and unloads it after the last."""
        if (self.folder / model).exists():
            shutil.rmtree((self.folder / model).rename(self._spare / model))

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
        """Unlink every version but `kept`, so that the user may delete them."""
        for version in {*versions(self.folder / model)} - {kept}:
            (self.folder / model / str(version)).unlink()
