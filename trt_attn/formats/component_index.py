"""A bundle's components.json: which parts of a diffusers pipeline lie beside its transformer."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field

from trt_attn.errors import InputError
from trt_attn.formats.schema import Document, Word

INDEX = "components.json"

EntryName = Annotated[str, Field(pattern=r"^\w+(\.json)?$")]


class ComponentIndex(Document):
    HEADER: ClassVar = {"format": "trt-attn-components", "format_version": 1}

    pipeline: Word  # the diffusers class
    source: str  # the pipeline's folder, absolute or relative to the bundle
    variant: Word | None  # of the source's weights
    exported: dict[Word, Word]  # the class of each model that has a bundle in the subfolder of its name
    copied: list[EntryName]  # the pipeline's index, and the folders that have no weights
    left_out: dict[Word, Word]  # the class of each model that is still read from `source`

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """The bundle's index, or None if it has no components. Raises InputError if it is damaged."""
        file = folder / INDEX
        if not (file.is_file() and cls.HEADER["format"].encode() in file.read_bytes().replace(b"\0", b"")):
            return None
        return cls.from_file(file, "Copy the bundle again, or export it again.")

    def left_out_folders(self, bundle: Path) -> dict[str, Path]:
        """The source's folder for each model that the bundle lacks. Raises InputError if one is gone."""
        folders = {name: bundle / self.source / name for name in self.left_out}
        if gone := [name for name, folder in folders.items() if not folder.is_dir()]:
            raise InputError(
                f"{bundle} has no {gone[0]}, and {folders[gone[0]]} is gone. "
                "Put it back, or export with --components all."
            )
        return folders

    def entries(self) -> list[str]:
        """The names that the components take in the bundle's folder."""
        return [*self.exported, *self.copied, INDEX]
