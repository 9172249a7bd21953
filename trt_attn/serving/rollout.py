"""Follows `deploy` and `rollback` under a running server, and changes the API and both models over together."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trt_attn import staging
from trt_attn.errors import RequirementError, TrtAttnError
from trt_attn.formats import repository
from trt_attn.formats.model_config import ModelConfig
from trt_attn.formats.repository import CONFIG, TEXT_TO_IMAGE, TRANSFORMER, Deployment
from trt_attn.serving import network, protocol
from trt_attn.serving.gpu_memory import NO_SECOND_COPY, GpuBudget
from trt_attn.serving.mirror import Mirror
from trt_attn.serving.process import Process

log = logging.getLogger(__name__)

_POLL_SECONDS, _WAIT_SECONDS = 0.5, 0.05
_IDLE_SECONDS = 30  # Triton polls every second, so by then it has passed over a version that it is not loading.


@dataclass(frozen=True)
class Release:
    """What a repository says to serve. Both models get its number, even if `text_to_image` is from an older folder."""

    folder: Path
    version: int
    sources: dict[str, int]  # the version folder of each model
    configs: dict[str, ModelConfig]
    deployment: Deployment  # of `transformer`, whose folder the user may delete while it is still loaded
    chosen_at: int  # so that a version which failed to load is tried again if `rollback` names it again
    serves_tensors: bool  # whether Triton loads `transformer`

    @classmethod
    def read(cls, folder: Path) -> Self:
        with staging.locked(folder):  # A deploy or a rollback holds this lock between its renames.
            version = repository.served_version(folder) or repository.stored_versions(folder)[-1]
            sources = repository.model_versions(folder, version)
            configs = {model: repository.config_for(folder, model, number) for model, number in sources.items()}
            deployment = Deployment.read(folder / TRANSFORMER / str(version))
            if TEXT_TO_IMAGE in configs:
                protocol.complete(configs[TEXT_TO_IMAGE], deployment)
                protocol.allow_nudges(configs[TEXT_TO_IMAGE])
                if deployment.backend == "python":
                    protocol.load_on_demand(configs[TRANSFORMER])
            chosen_at = (folder / TRANSFORMER / CONFIG).stat().st_mtime_ns
            return cls(folder, version, sources, configs, deployment, chosen_at, bool(deployment.inputs))

    def path(self, model: str) -> Path:
        return self.folder / model / str(self.sources[model])

    def within(self, budget: GpuBudget) -> Self:
        """Triton's other backends load `transformer` at once, so leave it out if that would crowd out the pipeline."""
        if self.deployment.backend == "python" or TEXT_TO_IMAGE not in self.sources:
            return self
        if budget.fits_twice(self.deployment, self.path(TRANSFORMER), self.path(TEXT_TO_IMAGE)):
            return self
        log.warning(NO_SECOND_COPY)
        return replace(self, serves_tensors=False)

    def serves(self, model: str) -> bool:
        return model in self.sources and (self.serves_tensors or model != TRANSFORMER)

    def show(self, mirror: Mirror, model: str) -> None:
        if self.serves(model):
            mirror.show(model, self.version, self.sources[model], self.configs[model])
        else:
            mirror.hide(model)


class _Stopped(Exception):
    pass


# Gets the API ready for a release, which may take seconds. Returns the function that switches it over.
Prepare = Callable[[Release], Callable[[], None]]


class Rollout:
    def __init__(
        self,
        release: Release,
        mirror: Mirror,
        process: Process,
        address: str,
        prepare: Prepare,
        budget: GpuBudget,
    ) -> None:
        """Triton serves `release` now, and its HTTP port is at `address`."""
        self._release, self._mirror, self._process = release, mirror, process
        self._address, self._prepare, self._budget = address, prepare, budget
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="trt-attn rollout", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def finish_images(self, deadline: float) -> None:
        """Unload `text_to_image`, and wait for its images under way, but not past `deadline`.

        Call this after `stop` and before SIGTERM, after which Triton may drop what waits in its queue.
        """
        self._mirror.hide(TEXT_TO_IMAGE)
        while time.monotonic() < deadline and self._holds_other_versions(TEXT_TO_IMAGE, kept=set()):
            if self._process.ended(within=_WAIT_SECONDS):
                return

    def _follow(self) -> None:
        tried = self._release
        reported = ""
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._mirror.link_others()
                if (wanted := Release.read(self._release.folder)) != tried:
                    tried = wanted
                    reported = ""
                    self._change_to(wanted)
            except _Stopped:
                return
            except Exception as error:  # Whatever is wrong with the new version, the old one goes on.
                log.debug("The repository could not be followed.", exc_info=error)
                if str(error) != reported:
                    reported = str(error)
                    cause = reported if isinstance(error, TrtAttnError) else f"{type(error).__name__}: {reported}"
                    log.warning("Still serving version %d: %s", self._release.version, cause)

    def _change_to(self, new: Release) -> None:
        old = self._release
        if (new.version, new.sources, new.configs) == (old.version, old.sources, old.configs):
            return
        log.info("Loading version %d.", new.version)
        self._budget.check_swap(old.deployment, new.deployment)
        new = new.within(self._budget)
        switch_api = self._prepare(new)
        try:
            self._replace(new, TEXT_TO_IMAGE, switch_api)
            self._replace(new, TRANSFORMER)
        except RequirementError:
            self._replace(old, TEXT_TO_IMAGE, self._prepare(old))
            self._replace(old, TRANSFORMER)
            raise
        self._release = new
        log.info("Serving version %d.", new.version)

    def _replace(self, release: Release, model: str, when_loaded: Callable[[], None] = lambda: None) -> None:
        """Switch `model` to `release`. Returns once its other versions have answered their last requests."""
        release.show(self._mirror, model)
        kept = {release.version} if release.serves(model) else set()
        if kept:
            self._wait_for_load(release, model)
        when_loaded()
        while self._holds_other_versions(model, kept):
            self._pause()
        self._mirror.prune(model, release.version)

    def _holds_other_versions(self, model: str, kept: set[int]) -> bool:
        """Whether a version outside `kept` may be loading, be loaded, or still have requests to answer."""
        with self._mirror.listing(model):
            states = network.version_states(self._address)
        return states is None or any(
            entry.model == model and entry.version not in kept and entry.state != "UNAVAILABLE" for entry in states
        )

    def _wait_for_load(self, release: Release, model: str) -> None:
        """Raises RequirementError if the version fails to load, or if Triton never starts to load it."""
        has_started = False  # Until then, UNAVAILABLE is left from an earlier attempt or from an unloading.
        busy_at = time.monotonic()
        while True:
            states = network.version_states(self._address)
            state = {(entry.model, entry.version): entry.state for entry in states or ()}.get((model, release.version))
            if state == "READY":
                return
            has_started |= state == "LOADING"
            if states is None or any(entry.state in ("LOADING", "UNLOADING") for entry in states):
                busy_at = time.monotonic()
            if (has_started and state == "UNAVAILABLE") or time.monotonic() - busy_at > _IDLE_SECONDS:
                raise RequirementError(
                    f"{model} of version {release.version} did not load. Deploy again, or run trt-attn rollback, "
                    "since a restart would load it too."
                )
            self._pause()

    def _pause(self) -> None:
        if self._stopping.wait(_WAIT_SECONDS):
            raise _Stopped
