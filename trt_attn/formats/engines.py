"""The engines in a bundle. Beside each lies a record of everything that it was built from."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trt_attn import staging
from trt_attn.formats.bundle import ENGINE_PREFIX, Bundle

Recipe = dict[str, Any]


def path_for(bundle: Bundle, recipe: Recipe) -> Path:
    key = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:16]
    return bundle.path / f"{ENGINE_PREFIX}-{'' if recipe['gpu'] else 'rtx-'}{key}.engine"


def save(engine: Any, path: Path, recipe: Recipe) -> None:
    with staging.whole_file(path) as file:
        size = file.write_bytes(memoryview(engine))
    with staging.whole_file(record_of(path)) as file:
        file.write_text(json.dumps({"recipe": recipe, "bytes": size}, indent=1) + "\n")


def stored(bundle: Bundle) -> dict[Path, Recipe]:
    """The whole engines and their recipes. The one that `build` last made or reused comes last."""
    engines = {}
    for file in sorted(bundle.path.glob(f"{ENGINE_PREFIX}-*.engine.json"), key=lambda path: path.stat().st_mtime_ns):
        try:
            path, record = file.with_suffix(""), json.loads(file.read_bytes())
            if record["bytes"] == path.stat().st_size:
                engines[path] = record["recipe"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            continue
    return engines


def newest(bundle: Bundle, suits: Callable[[Recipe], bool]) -> tuple[Path, Recipe] | None:
    """The last engine that suits, and was built from the graph and weights as they are now."""
    candidates = [(path, recipe) for path, recipe in stored(bundle).items() if suits(recipe)]
    digest = bundle.digest() if candidates else None
    return next((each for each in reversed(candidates) if each[1]["model"] == digest), None)


def prefer(engine: Path) -> None:
    with suppress(OSError):  # A bundle may be read-only.
        record_of(engine).touch()


def record_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")
