"""The folder that Triton polls: links to the repository's versions, under configurations of `serve`'s own.

So `serve` decides when each model changes version, and never writes to the repository.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from trt_attn.formats import model_config
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.repository import CONFIG, MODELS, versions
from trt_attn.staging import PREFIX


class Mirror:
    def __init__(self, repository: Path, scratch: Path) -> None:
        self.repository, self.folder, self._spare = repository.resolve(), scratch / "models", scratch / "spare"
        self.folder.mkdir()
        self._spare.mkdir()

    def link_others(self) -> None:
        """The plugin library, and any models that the user added, which Triton then follows by itself."""
        wanted = {each.name for each in self.repository.iterdir() if not each.name.startswith(PREFIX)} - {*MODELS}
        linked = {each.name for each in self.folder.iterdir()} - {*MODELS}
        for name in wanted - linked:
            (self.folder / name).symlink_to(self.repository / name)
        for name in linked - wanted:
            (self.folder / name).unlink()

    def show(self, model: str, sources: Mapping[int, int], config: ModelConfig) -> None:
        """Have Triton serve those versions alone. `sources` gives the repository's folder for each."""
        is_new = not (self.folder / model).exists()
        (target := (self._spare if is_new else self.folder) / model).mkdir(exist_ok=True)
        for version, source in sources.items():
            self._link(target / str(version), self.repository / model / str(source))
        (self._spare / CONFIG).write_text(model_config.as_text(model_config.pinned(config, sources)))
        (self._spare / CONFIG).replace(target / CONFIG)
        if is_new:
            target.rename(self.folder / model)
        for link in [each for each in target.glob("*") if not each.exists()]:  # Triton ignores a model with one.
            link.unlink()

    def add_files(self, model: str, version: int) -> None:
        """For another model to read. Triton loads only what `show` names."""
        self._link(self.folder / model / str(version), self.repository / model / str(version))

    def _link(self, link: Path, source: Path) -> None:
        if not link.is_symlink() or link.readlink() != source:
            (self._spare / "link").symlink_to(source)
            (self._spare / "link").replace(link)

    def hide(self, model: str) -> None:
        """Triton then takes no more requests for it, and unloads it after the last."""
        if (self.folder / model).exists():
            shutil.rmtree((self.folder / model).rename(self._spare / model))

    def prune(self, model: str, kept: int) -> None:
        """Forget the other versions, which the user may now delete."""
        for version in {*versions(self.folder / model)} - {kept}:
            (self.folder / model / str(version)).unlink()
