"""Finds the fastest candidate within the budget, drawing only those that could beat the best so far.

It assumes that skipping more steps, or quantising more, does not improve an image. Where that is wrong it may miss a
faster candidate, but it never chooses one that it has not drawn.
"""

import logging
from collections.abc import Iterator, Sequence

from trt_attn.errors import TrtAttnError
from trt_attn.formats.tuning import Skipping
from trt_attn.tuning.candidates import Candidate, Recipe, Trial
from trt_attn.tuning.choices import EXPORT_CHOICES, skipping_ladders
from trt_attn.tuning.trials import Trials

log = logging.getLogger(__name__)

MOST_DRAWINGS = 20  # of all the prompts with every step
_CONFIRMATIONS = 4  # The last is of the candidate that loses nothing.
_MOST_FOR_SEARCH = MOST_DRAWINGS - _CONFIRMATIONS


class Search:
    def __init__(self, trials: Trials, min_psnr: float) -> None:
        self._trials, self.min_psnr = trials, min_psnr
        self._bar = min_psnr  # for the search's prompts. It rises when a choice fails on the others.
        self.exact = trials.judge(Candidate())
        self.tried = {self.exact.candidate: self.exact}
        self.checked: dict[Candidate, Trial] = {}  # on the prompts that the search does not see
        self.notes: list[str] = []
        self._failed: set[Recipe] = set()

    def run(self) -> Trial | None:
        """The fastest candidate that meets the budget on both halves of the prompts, or None."""
        if self.exact.psnr < self.min_psnr:
            return None
        while self.exact.candidate not in self.checked:
            is_last = len(self.checked) == _CONFIRMATIONS - 1
            if not is_last:
                self._explore()
            choice = self.exact if is_last else self._best()
            check = self.checked[choice.candidate] = self._trials.judge(choice.candidate, held_out=True)
            if check.psnr >= self.min_psnr:
                return choice
            shortfall = self.min_psnr - check.psnr
            self._bar = max(self._bar, min(choice.psnr + shortfall, self.exact.psnr))
            log.info("That is below the budget, so the search now asks for %.1f dB.", self._bar)
        return None

    def _best(self) -> Trial:
        passing = [
            trial for trial in self.tried.values() if trial.psnr >= self._bar and trial.candidate not in self.checked
        ]
        return min(passing, key=lambda trial: (trial.cost, -trial.psnr))

    def _explore(self) -> None:
        """First choose how to skip steps. Then try each choice of export, with that way of skipping."""
        ladders = skipping_ladders(self._trials.steps)
        for ladder in ladders:
            try:
                self._climb(Recipe(), ladder)
            except TrtAttnError as error:
                self._note(f"Could not try {ladder[-1]}: {error}")
        fastest = self._best_unquantised()
        ladder = next(ladder for ladder in ladders if fastest.candidate.skipping in ladder)
        ladder = ladder[: ladder.index(fastest.candidate.skipping) + 1]
        best_recipe = Recipe()
        for choice in EXPORT_CHOICES:
            for series in choice(best_recipe, self._trials):
                self._try_series(series, ladder, fastest.cost)
            best_recipe = self._best().candidate.recipe

    def _best_unquantised(self) -> Trial:
        passing = [trial for trial in self.tried.values() if trial.psnr >= self._bar]
        return min((trial for trial in passing if trial.candidate.recipe == Recipe()), key=lambda trial: trial.cost)

    def _try_series(self, series: Iterator[Recipe], ladder: Sequence[Skipping], least_share: float) -> None:
        """`least_share` is the cost of the unquantised model with as many steps skipped as it can bear."""
        recipe = Recipe()
        try:
            while self._can_spend() and (recipe := next(series, Recipe())) != Recipe() and recipe not in self._failed:
                self._climb(recipe, ladder)
                if self._trials.step_cost(recipe) * least_share >= self._best().cost:
                    return  # The rest of the series is slower still.
        except TrtAttnError as error:
            self._failed.add(recipe)
            self._note(f"Could not try {recipe}: {error}")

    def _climb(self, recipe: Recipe, ladder: Sequence[Skipping]) -> None:
        """Bisect for the fastest rung that passes, among those that could beat the best so far."""
        step_cost, best = self._trials.step_cost(recipe), self._best().cost
        rungs = [skipping for skipping in ladder if step_cost * self._least_computed(skipping) < best * (1 - 1e-9)]
        # A challenger usually fails, which its slowest rung shows at once.
        index = 0 if len(rungs) < len(ladder) - 1 else len(rungs) // 2
        while rungs and self._can_spend():
            candidate = Candidate(recipe, rungs[index])
            trial = self.tried[candidate] = self._trials.judge(candidate)
            if trial.psnr >= self._bar and candidate not in self.checked:
                rungs = rungs[index + 1 :]
            elif trial.cost < self._best().cost:
                rungs = rungs[:index]
            else:
                return
            index = len(rungs) // 2

    def _least_computed(self, skipping: Skipping) -> float:
        """The share of the steps that is computed. The first-block cache's depends on the image."""
        if skipping.forecast:
            return sum(map(skipping.forecast.computes, range(self._trials.steps))) / self._trials.steps
        return 0 if skipping.skips else 1

    def _can_spend(self) -> bool:
        if self._trials.spent < _MOST_FOR_SEARCH:
            return True
        self._note(f"The search stopped early, to stay within {MOST_DRAWINGS} drawings of the prompts.")
        return False

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
