"""The version that a repository serves now. The next one takes from it whatever `deploy` is not told to change."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trt_attn.formats import repository
from trt_attn.formats.repository import TEXT_TO_IMAGE, TRANSFORMER, Deployment, PipelineConfig
from trt_attn.serving.protocol import pipeline_of


@dataclass(frozen=True)
class ServedImages:
    """A version of `text_to_image`."""

    folder: Path
    deployment: Deployment
    pipeline: PipelineConfig

    @property
    def version(self) -> int:
        return int(self.folder.name)


@dataclass(frozen=True)
class Served:
    folder: Path  # of that version of `transformer`
    deployment: Deployment
    images: ServedImages | None  # After a --transformer-only deploy, it is from an older version.

    @classmethod
    def read(cls, destination: Path) -> Self | None:
        """Read the served version; None for a new or empty folder. Raises InputError for any other non-repository."""
        repository.check_destination(destination)
        if (version := repository.served_version(destination)) is None:
            return None
        images = None
        if images_version := repository.model_versions(destination, version).get(TEXT_TO_IMAGE):
            folder = destination / TEXT_TO_IMAGE / str(images_version)
            images = ServedImages(folder, Deployment.read(folder), pipeline_of(folder))
        folder = destination / TRANSFORMER / str(version)
        return cls(folder, Deployment.read(folder), images)

    @property
    def version(self) -> int:
        return int(self.folder.name)
