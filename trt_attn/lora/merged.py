"""A bundle's copies of its merged LoRAs. The next training run may overwrite the originals."""

import logging
from pathlib import Path

from trt_attn.errors import InputError
from trt_attn.formats import digests, migrations
from trt_attn.formats.bundle import LORAS, MANIFEST, Bundle
from trt_attn.formats.manifest import MergedLora
from trt_attn.lora.adapter import Adapter

log = logging.getLogger(__name__)


def keep(adapter: Adapter, scale: float, bundle_folder: Path, index: int) -> MergedLora:
    """Copy a LoRA that has been merged into the new bundle, and return its entry for the manifest."""
    folder = bundle_folder / LORAS / str(index)
    folder.mkdir(parents=True)
    weights = adapter.file.copy_into(folder)
    if adapter.text_encoder_keys:
        log.warning(
            "%d tensors of %s are for a text encoder, not the transformer. `load_pipeline`, `deploy` and `compare` "
            "apply them; in a pipeline of your own, call pipe.transformer.merge_into_text_encoders(pipe) once.",
            *(len(adapter.text_encoder_keys), weights.name),
        )
    return MergedLora(
        path=str(weights.relative_to(bundle_folder)),
        scale=scale,
        left_out=adapter.left_out,
        text_encoder_keys=len(adapter.text_encoder_keys),
        xxh128=digests.of_file(weights),
    )


def stored(bundle: Bundle) -> list[tuple[Path, float]]:
    """The file and the scale of each merged LoRA. Raises InputError unless they are what the export merged."""
    return [(file_of(bundle, record), record.scale) for record in bundle.manifest.source.loras]


def file_of(bundle: Bundle, record: MergedLora) -> Path:
    """The path of a merged LoRA. Raises InputError if the file is missing or has changed."""
    path = bundle.path / record.path
    if not path.is_file():
        raise InputError(
            f"A merged LoRA is no longer at {path}. Put it back, or export again; "
            f"`compare` also takes each as --lora FILE:{record.scale:g}."
        )
    if record.xxh128 is None:
        migrations.check_uncopied_lora(path, bundle.path / MANIFEST)
    elif digests.of_file(path) != record.xxh128:
        raise InputError(f"{path} has changed since the export. Copy the bundle again, or export it again.")
    return path
