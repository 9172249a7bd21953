"""Where an export learns a checkpoint's calls from: its pipeline, the user's examples, or both."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint, sources
from trt_attn.exporter.no_weights import map_tensors
from trt_attn.exporter.pipeline.probes import Keywords, Learned, learn_calls
from trt_attn.exporter.pipeline.source import CONFIG, SourcePipeline
from trt_attn.exporter.transformer import recorded_path
from trt_attn.families import BY_PIPELINE, PIPELINE_KEY, FixedInputFamily, family_for
from trt_attn.formats import captures
from trt_attn.formats.bundle import AnyPath
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.manifest import PipelineRecord
from trt_attn.formats.module_call import Arguments, split_arguments
from trt_attn.formats.paths import pipeline_indexes
from trt_attn.formats.tensor_files import read_json

Examples = list[tuple[str, Arguments]]  # the user's calls, each with the name that a message gives it


class Origin:
    """`pipeline` is None if the export needs none, or has only `examples`. `checkpoint` knows its family."""

    def __init__(
        self,
        source: AnyPath,
        checkpoint: Checkpoint,
        named: Path | None,
        has_components: bool,
        examples: Examples,
        variations: Sequence[Keywords],
    ) -> None:
        """`named` is --pipeline's folder. Raises InputError if the calls are unknown, or an option has no effect."""
        self.examples, self._variations, self._is_named = examples, variations, named is not None
        self._learned: Learned | None = None
        name = checkpoint.config["_class_name"]
        is_fixed = isinstance(family_for(checkpoint.config), FixedInputFamily)
        may_differ = any(family.class_name == name for family in BY_PIPELINE.values())
        folder = named
        if not named and checkpoint.path.name == TRANSFORMER and (has_components or may_differ or not is_fixed):
            folder = sources.pipeline_folder(source, checkpoint.path, checkpoint.variant, has_components)
            folder = folder if has_components or pipeline_indexes(folder) else None
        for index in pipeline_indexes(folder)[:1] if folder else ():
            if (class_name := str(read_json(index).get("_class_name"))) in BY_PIPELINE:
                checkpoint = replace(checkpoint, config=checkpoint.config | {PIPELINE_KEY: class_name})
        self.checkpoint, self._family = checkpoint, family_for(checkpoint.config)
        if is_fixed := isinstance(self._family, FixedInputFamily):
            given = {"--more-examples": examples, "--pipeline-arguments": variations}
            given["--pipeline without --components"] = [] if named is None or has_components else [{}]
            if unused := [option for option, value in given.items() if value]:
                raise InputError(f"A {name}'s graph has fixed inputs, so {unused[0]} has no effect. Leave it out.")
        if folder is None and (has_components or variations):
            option = "--components" if has_components else "--pipeline-arguments"
            raise InputError(
                f"{option} needs a whole pipeline's folder or Hub id, and {source} is one model. Add --pipeline."
            )
        if folder is None and not (is_fixed or examples):
            raise InputError(
                f"{source} is one {name}, and its calls are learned from its pipeline. Add --pipeline with that "
                'pipeline\'s folder or Hub id, or --more-examples FILE after trt_attn.capture(pipe, FILE, step="all").'
            )
        self.pipeline = None
        if folder and (has_components or not is_fixed):
            self.pipeline = SourcePipeline(folder, checkpoint.variant, checkpoint.loras, has_components)
            if (own := self.pipeline.transformer_class()) != name:
                raise InputError(f"The transformer of {folder} is {own}, expected a {name}. Pass the model's pipeline.")

    def learn(self) -> Learned:
        """The pipeline's calls. It runs the first time that they are needed."""
        assert self.pipeline is not None
        self._learned = self._learned or learn_calls(self.pipeline, self._family, self._variations)
        return self._learned

    def record(self, final: Path) -> PipelineRecord | None:
        """The pipeline, for the manifest of a bundle that will be in `final`."""
        if self.pipeline is None:
            return None
        learned, files = self.learn(), self.pipeline.files
        path = recorded_path(files.folder, final) if self._is_named else None
        return PipelineRecord(
            class_name=files.class_name, makes_video=learned.makes_video, needs_image=learned.needs_image, path=path
        )


def named_pipeline(source: AnyPath, variant: str | None, has_components: bool) -> tuple[Path, dict[str, Any]]:
    """The folder that --pipeline names, and its own transformer's config. Raises InputError if it is no pipeline."""
    folder = sources.pipeline_folder(source, None, variant, has_components)
    if not (file := folder / TRANSFORMER / CONFIG).is_file():
        raise InputError(f"--pipeline {source} has no {TRANSFORMER}/{CONFIG}. Pass a diffusers pipeline's folder.")
    return folder, read_json(file)


def read_variations(given: str | Keywords | Sequence[str | Keywords] | None) -> list[Keywords]:
    """The keywords of each --pipeline-arguments. Raises InputError unless each is a dict, or the JSON of one."""
    variations = []
    for item in [given] if isinstance(given, str | Mapping) else given or ():
        try:
            keywords = json.loads(item) if isinstance(item, str) else item
        except ValueError:
            keywords = None
        if not isinstance(keywords, Mapping):
            raise InputError(f"""Cannot read --pipeline-arguments {item!r}; use JSON like '{{"guidance_scale": 4}}'.""")
        variations.append(keywords)
    return variations


def read_examples(examples: Sequence[Any]) -> Examples:
    """Each is a capture's path, or the arguments of one call. Raises InputError for a file that is no capture."""
    found: Examples = []
    for index, example in enumerate(examples):
        if isinstance(example, str | os.PathLike):
            calls = captures.read_calls(Path(example).expanduser())
            distinct = {_form(call): call for call in calls}  # Most steps differ only in their values.
            found += [(str(example), ((), call)) for call in distinct.values()]
        else:
            found.append((f"more_examples[{index}]", split_arguments(example)))
    return found


def _form(call: Mapping[str, Any]) -> str:
    return repr(map_tensors(call, lambda x: (x.shape, x.dtype), vars))
