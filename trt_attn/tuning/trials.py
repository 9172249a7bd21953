"""Draws the prompts with PyTorch and with candidates, and measures both quality and cost. Nothing is done twice."""

import logging
import math
import time
from collections.abc import Sequence
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.timing import median_seconds, wall_clock
from trt_attn.comparison.cost import measure_cost
from trt_attn.comparison.images import ImageComparison
from trt_attn.comparison.pipeline import Generation, Job, PromptRunner
from trt_attn.comparison.quantized import QuantizedLayers
from trt_attn.comparison.report_data import show_psnr
from trt_attn.comparison.similarity import frame_psnrs
from trt_attn.errors import RequirementError
from trt_attn.exporter.device import moved, release_memory, running_pytorch
from trt_attn.exporter.pytorch_model import StreamedModel
from trt_attn.formats.tuning import Skipping
from trt_attn.skipping.sparsity import dense_steps
from trt_attn.tuning.candidates import Candidate, Recipe, Trial
from trt_attn.tuning.exports import Exports
from trt_attn.tuning.target import Target
from trt_attn.tuning.work import GemmError, Products, count_products, counted_work
from trt_attn.tuning.workspace import Workspace

log = logging.getLogger(__name__)

_REFERENCE = None  # in place of a candidate, for PyTorch's images
_TIMED_ROUNDS = 5


class Trials:
    """Each prompt has its own seed. The search sees every other prompt, and the rest confirm its choice."""

    def __init__(
        self, comparison: ImageComparison, runner: PromptRunner, exports: Exports, workspace: Workspace, target: Target
    ) -> None:
        self.target, self.settings, self.steps = target, runner.settings, runner.settings.steps
        self._comparison, self._runner, self._exports, self._workspace = comparison, runner, exports, workspace
        self._jobs = [job._replace(seed=job.prompt) for job in runner.jobs()]
        self._trials: dict[tuple[Candidate, bool], Trial] = {}
        self.spent = 1.0  # in drawings of all the prompts with every step, of which PyTorch's is the first

    def seconds_to_draw_once(self) -> float:
        """An estimate for all the prompts, from one image."""
        self._example()
        return len(self._jobs) * self._workspace[_key(Candidate(), self._jobs[0])]["seconds"]

    def draw_references(self) -> None:
        """Raises RequirementError if PyTorch's own images are not finite."""
        self._exports.unload()
        images = self._images(_REFERENCE, self._jobs)
        release_memory()
        if not all(image["finite"] for image in images):
            raise RequirementError("PyTorch's own image has NaN or Inf, so nothing can be judged. Try --dtype bf16.")

    def judge(self, candidate: Candidate, held_out: bool = False) -> Trial:
        """Draw the search's prompts with the candidate, or else the others."""
        if (candidate, held_out) in self._trials:
            return self._trials[candidate, held_out]
        jobs = self._jobs[held_out::2]
        images = self._images(candidate, jobs)
        scores = {
            job.prompt: min(frame_psnrs(image["pixels"], self.pixels(_REFERENCE, job.prompt)))  # as `compare` judges
            if image["finite"]
            else -math.inf
            for job, image in zip(jobs, images, strict=True)
        }
        worst = min(scores, key=scores.__getitem__)
        computed = mean(image["computed"] for image in images)
        cost = computed * self.step_cost(candidate.recipe)
        if candidate.skipping.cache_threshold is not None:
            cost += (1 - computed) * self.step_cost(candidate.recipe, first_block_only=True)
        trial = Trial(candidate, scores[worst], worst, cost, computed, median(image["seconds"] for image in images))
        self._trials[candidate, held_out] = trial
        self.spent += computed * len(jobs) / len(self._jobs)
        log.info("%s %s: %s at %.2fx.", "Checked" if held_out else "Tried", candidate, show_psnr(trial.psnr), 1 / cost)
        return trial

    def pixels(self, candidate: Candidate | None, prompt: int) -> Tensor:
        """An image that has been drawn: a candidate's, or with None, PyTorch's."""
        return self._workspace[_key(candidate, self._jobs[prompt])]["pixels"]

    def step_cost(self, recipe: Recipe, first_block_only: bool = False) -> float:
        """The mean cost of one call, as a share of the empty recipe's. A forecast step counts as free."""
        early, late = (self._absolute_cost(own, first_block_only) for own in (recipe.dense, recipe))
        return (late + (early - late) * dense_steps(self.steps) / self.steps) / self._absolute_cost(Recipe(), False)

    def sparse_saving(self, sparsity: float) -> float:
        """About what share of a step's multiplications that sparsity leaves out."""
        products = self._products()
        return products.skipped(sparsity, self.settings.text_tokens) / sum(products.by_layer.values())

    def gemm_errors(self, recipe: Recipe) -> list[GemmError]:
        """What each of the recipe's quantised GEMMs does to its own block, in one call from the middle of an image."""

        def measure() -> list[tuple[list[str], float]]:
            self._exports.unload()
            opened, comparison, example = self._exports.bundle(recipe), self._comparison, self._example()
            layers = QuantizedLayers(opened, opened.shared_model.graph, comparison.checkpoint)
            with running_pytorch(), torch.inference_mode():
                cost = measure_cost(layers, comparison.family, example["arguments"], example["output"])
            return [(gemm.layers, gemm.error) for gemm in cost.layers]

        errors, products = self._workspace.remember(("errors", recipe.options), measure), self._products().by_layer
        return [GemmError(layers, error, sum(products.get(path, 0) for path in layers)) for layers, error in errors]

    def _absolute_cost(self, recipe: Recipe, first_block_only: bool) -> float:
        def measure() -> float:
            if not self.target.is_measured:
                manifest = self._exports.bundle(recipe).manifest
                blocks = sum(stage.kind == "block" for stage in manifest.stages)
                products, has_fp8 = self._products(), "fp8" in self.target.formats
                skipped = products.skipped(recipe.sparsity, self.settings.text_tokens)
                work = counted_work(products.by_layer, manifest.options, has_fp8, skipped)
                return work / (blocks if first_block_only else 1)
            model = self._exports.model(
                Candidate(recipe, Skipping(cache_threshold=math.inf if first_block_only else None))
            )
            arguments = moved(self._example()["arguments"], model.device)
            model.set_sparsity(recipe.sparsity or 0, dense_share=0)
            # Reading one value waits for the GPU.
            timed = {"step": lambda: model(**arguments)[0].flatten()[0].item()}
            return median_seconds(timed, wall_clock, _TIMED_ROUNDS)["step"]

        return self._workspace.remember(("cost", recipe.options, recipe.sparsity, first_block_only), measure)

    def _products(self) -> Products:
        def count() -> tuple[Any, ...]:
            comparison = self._comparison
            model = StreamedModel(comparison.checkpoint, comparison.family, comparison.dtype).self_loading()
            return tuple(count_products(model, moved(self._example()["arguments"], comparison.device)))

        return Products(*self._workspace.remember("multiplications", count))

    def _example(self) -> dict[str, Any]:
        """The arguments and the output of the call in the middle of the first image."""

        def capture() -> dict[str, Any]:
            calls: list[Any] = []

            def keep(_: Any, __: Any, arguments: dict[str, Any], output: Any) -> None:
                is_middle = len(calls) == self.steps // 2
                calls.append(moved({"arguments": arguments, "output": output[0]}, "cpu") if is_middle else None)

            with self._exports.model(Candidate()).register_forward_hook(keep, with_kwargs=True):
                self._draw(Candidate(), self._jobs[:1])
            example = calls[self.steps // 2]
            example["arguments"].pop("return_dict", None)
            return example

        return self._workspace.remember("example", capture)

    def _images(self, candidate: Candidate | None, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        if missing := [job for job in jobs if _key(candidate, job) not in self._workspace]:
            self._draw(candidate, missing)
        return [self._workspace[_key(candidate, job)] for job in jobs]

    def _draw(self, candidate: Candidate | None, jobs: Sequence[Job]) -> None:
        """Store each image as soon as it is drawn, so that an interruption loses one at most."""
        model = candidate and self._exports.model(candidate)
        start = time.perf_counter()

        def store(job: Job, image: Generation) -> None:
            nonlocal start
            computed = 1 - (image.skipped or 0) / (image.calls or 1)
            facts = {"finite": image.finite, "computed": computed, "seconds": time.perf_counter() - start}
            self._workspace[_key(candidate, job)] = {"pixels": image.pixels, **facts}
            start = time.perf_counter()

        self._runner.on_generation = store
        with running_pytorch():
            if model is None:
                self._comparison.with_pytorch(self._runner, jobs)
            else:
                self._runner.generate(model, str(candidate), jobs)


def _key(candidate: Candidate | None, job: Job) -> object:
    return ("image", *job, candidate and (candidate.recipe.options, candidate.settings.model_dump()))
