"""The candidates' bundles. They stay on disk while there is room, and one at a time is in memory."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import trt_attn
from trt_attn.errors import RequirementError
from trt_attn.exporter.device import release_memory
from trt_attn.formats import bundle
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.tuning import Tuned
from trt_attn.sizes import Size
from trt_attn.tuning.candidates import Candidate, Recipe
from trt_attn.tuning.workspace import name_for

_ROOM = 3  # times the unquantised weights: for the next export, its engine, and some to spare
_FRAMES = "1..5"  # of the videos that are drawn


class Exports:
    def __init__(self, source: Any, options: Mapping[str, Any], folder: Path, backend: str, size: Size) -> None:
        """`options` are the user's own, for `export`."""
        self._source, self._options, self._folder, self._backend, self._size = source, options, folder, backend, size
        self._bundles: dict[Recipe, Bundle] = {}  # the last one used is last
        self._loaded: tuple[Recipe, bool] | None = None
        self._model: Any = None

    def bundle(self, recipe: Recipe) -> Bundle:
        opened = self._bundles.pop(recipe := recipe.dense, None)
        if opened is None:
            self._make_room()
            with _quiet():
                folder = self._folder / name_for(recipe.options)
                opened = Bundle.open(trt_attn.export(self._source, folder, **self._options, **dict(recipe.options)))
        self._bundles[recipe] = opened
        return opened

    def model(self, candidate: Candidate) -> Any:
        """The candidate's transformer, loaded and skipping steps in its way."""
        opened = self.bundle(candidate.recipe)
        is_split = candidate.skipping.cache_threshold is not None
        if self._loaded != (candidate.recipe.dense, is_split):
            self.unload()
            with _quiet():
                if self._backend == "tensorrt":
                    self._build(opened, is_split)
                self._model = trt_attn.load(opened.path, backend=self._backend)
            self._model.ignore_text_encoder_keys()  # They are merged into the pipeline that draws.
            self._loaded = candidate.recipe.dense, is_split
        candidate.settings.apply(self._model)
        return self._model

    def unload(self) -> None:
        self._model = self._loaded = None
        release_memory()

    def publish(self, recipe: Recipe, tuned: Tuned, output: Path) -> None:
        """Move the very files that were judged to `output`. Their engines cover only one size, and stay behind."""
        self.unload()
        opened = self.bundle(recipe)
        with bundle.replacing(output) as content:
            for entry in opened.path.iterdir():
                if not entry.name.startswith(bundle.ENGINE_PREFIX):
                    shutil.move(entry, content)
            (content / bundle.MANIFEST).write_text(opened.manifest.model_copy(update={"tuned": tuned}).to_json())

    def _make_room(self) -> None:
        """Delete the bundles that were used longest ago. The unquantised one stays: it holds the LoRAs."""
        for recipe in [recipe for recipe in self._bundles if recipe != Recipe()]:
            if shutil.disk_usage(self._folder).free < _ROOM * self._bundles[Recipe()].manifest.weights_bytes:
                self.unload()
                shutil.rmtree(self._bundles.pop(recipe).path)

    def _build(self, opened: Bundle, step_cache: bool) -> None:
        options: dict[str, Any] = {"size": str(self._size), "batch": 1, "step_cache": step_cache}
        options["frames"] = _FRAMES if opened.manifest.family().makes_video else None
        try:
            trt_attn.build(opened.path, **options)
        except RequirementError:  # Often only the quantised weights fit the GPU.
            trt_attn.build(opened.path, **options, weight_streaming=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """Leave out what the other steps say of bundles that the user will not see."""
    levels = {"exporter": logging.WARNING, "engine": logging.WARNING, "backends.choice": logging.ERROR}
    loggers = {logging.getLogger(f"trt_attn.{name}"): level for name, level in levels.items()}
    before = {logger: logger.level for logger in loggers}
    for logger, level in loggers.items():
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, level in before.items():
            logger.setLevel(level)
