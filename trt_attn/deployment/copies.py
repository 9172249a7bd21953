"""Puts a new version's large files in place: as hard links to equal files of the repository's versions, or as copies.

Nothing links to a bundle, so a version stays whole when its bundle changes.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from xxhash import xxh128

from trt_attn import progress, staging
from trt_attn.formats import bundle, digests, engines, paths
from trt_attn.formats.repository import MODELS, versions

_SHARED_FROM = 1 << 16  # bytes. Smaller files, which a user may want to edit, are each version's own.
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

Check = Callable[[str], None]  # raises InputError unless a file has the right digest


@dataclass
class Copies:
    """The files that a version is still to get, each by its place in that version."""

    sources: dict[Path, Path] = field(default_factory=dict)
    checks: dict[Path, Check] = field(default_factory=dict)

    def add(self, place: Path, source: Path, owner: bundle.Bundle, check: Check | None = None) -> None:
        """Add a file of `owner`. If no `check` of its digest vouches for it, it must not link out of that bundle."""
        self.sources[place] = source
        if check:
            self.checks[place] = check
        else:
            paths.check_link(source, owner.path)

    def add_weights(self, folder: Path, graph: bundle.Bundle) -> None:
        def check(digest: str) -> None:
            graph.verify(bundle.WEIGHTS, digest)

        source = graph.path / bundle.WEIGHTS
        self.add(folder / bundle.WEIGHTS, source, graph, check if graph.manifest.xxh128 else None)

    def add_engine(self, place: Path, engine: Path, graph: bundle.Bundle) -> None:
        def check(digest: str) -> None:
            engines.verify(engine, digest)

        self.add(place, engine, graph, check if engines.read_record(engine).xxh128 else None)

    def write(self, scratch: Path, repository: Path) -> None:
        """Fill the places, which lie in `scratch`, and check each file. The space is checked before the first copy."""
        first_places, repeats = self._first_places()
        stored = _files_by_size(repository)
        to_copy = {}
        with progress.task("Looking for unchanged files", _total(first_places)) as advance:
            for place, source in first_places.items():
                if not any(self._link_if_equal(place, file) for file in stored[source.stat().st_size]):
                    to_copy[place] = source
                advance(source.stat().st_size)
        staging.check_space(scratch, _total(to_copy), "This version", "Remove old versions with trt-attn prune")
        with progress.task("Copying the model", _total(to_copy)) as advance:
            for place in to_copy:
                self._copy(place, advance)
        for place, first in repeats.items():
            if place.name == bundle.WEIGHTS == first.name and _model_of(place, scratch) == _model_of(first, scratch):
                place.symlink_to(os.path.relpath(first, place.parent))  # as between a bundle's graphs
            elif not (first.stat().st_size >= _SHARED_FROM and _link(place, first)):
                self._copy(place, lambda _: None)

    def _first_places(self) -> tuple[dict[Path, Path], dict[Path, Path]]:
        """The source of each place that is the first to get it, and for each later place that first one."""
        by_source: dict[Path, Path] = {}
        repeats = {}
        for place, source in self.sources.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            if (first := by_source.setdefault(source.resolve(), place)) != place:
                repeats[place] = first
        return {place: source for source, place in by_source.items()}, repeats

    def _link_if_equal(self, place: Path, stored: Path) -> bool:
        """Compare the bytes, not the recorded digests, so that a new version never inherits a damaged file."""
        source, check = self.sources[place], self.checks.get(place)
        hasher = xxh128()
        if check or not source.samefile(stored):
            for new, old in zip_longest(digests.chunks(source), digests.chunks(stored)):
                if new != old:
                    return False
                hasher.update(new)
        if check:
            check(hasher.hexdigest())
        return _link(place, stored)

    def _copy(self, place: Path, advance: progress.Advance) -> None:
        hasher = xxh128()
        with place.open("wb") as copy:
            for chunk in digests.chunks(self.sources[place]):
                hasher.update(chunk)
                advance(copy.write(chunk))
        if check := self.checks.get(place):
            check(hasher.hexdigest())


def _files_by_size(repository: Path) -> dict[int, list[Path]]:
    """The files that a new version may share, under one name each, from the newest version to the oldest."""
    folders = [
        repository / model / str(number) for model in MODELS for number in reversed(versions(repository / model))
    ]
    files: dict[tuple[int, int], Path] = {}
    for file in (file for folder in folders for file in folder.rglob("*")):
        if stat.S_ISREG((status := file.lstat()).st_mode) and status.st_size >= _SHARED_FROM:
            files.setdefault((status.st_size, status.st_ino), file)
    by_size = defaultdict(list)
    for (size, _), file in files.items():
        by_size[size].append(file)
    return by_size


def _link(place: Path, stored: Path) -> bool:
    """False if the file system has no hard links, or the file is another user's."""
    try:
        place.hardlink_to(stored)
        place.chmod(place.stat().st_mode & ~_WRITABLE)  # Writing into it would change every version that has it.
    except OSError:
        place.unlink(missing_ok=True)
        return False
    return True


def _model_of(place: Path, scratch: Path) -> str:
    return place.relative_to(scratch).parts[0]


def _total(sources: dict[Path, Path]) -> int:
    return sum(source.stat().st_size for source in sources.values())
