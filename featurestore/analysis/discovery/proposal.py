"""What a search proposes, as a file of definitions and as a figure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from featurestore.analysis.discovery.definitions import FOUND, Candidate, with_inputs
from featurestore.analysis.discovery.search import LEVEL, Step, Verdict
from featurestore.analysis.yaml_text import comment, entry, flow

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Proposal:
    """`settings` are those of the set that was searched, and `start` is its score on the folds."""

    training_set: str
    settings: Mapping[str, Any]
    metric: str
    start: float
    steps: Sequence[Step]
    # None if no candidate got as far as the test.
    verdict: Verdict | None = None

    @property
    def name(self) -> str:
        return f"{self.training_set}_plus"

    @property
    def passes(self) -> bool:
        return bool(self.verdict and self.verdict.passes)

    @property
    def candidates(self) -> list[Candidate]:
        return [step.candidate for step in self.steps]

    @property
    def new_settings(self) -> dict[str, Any]:
        """The set with the proposals added. Their NULLs do not cost it any rows."""
        own, drop = list(self.settings.get("features", ())), self.settings.get("drop", {})
        settings = {**self.settings, "features": [*own, *(each.name for each in self.candidates)]}
        if drop.get("missing") is True:
            settings["drop"] = {**drop, "missing": [*own, self.settings["label"]]}
        return settings

    @property
    def conclusion(self) -> str:
        if not self.verdict:
            return "No candidate helped on the folds, so nothing is proposed."
        before, after, p_value = self.verdict
        found = f"On train rows that the search never saw, {self.metric} went from {before:.4f} to {after:.4f}"
        if self.passes:
            return f"{found} (p {'< 0.0001' if p_value < 1e-4 else f'= {p_value:.4f}'})."
        return f"{found}. That fails the test at {LEVEL:.0%} (p = {p_value:.2g}), so nothing is proposed."

    def text(self, notes: Sequence[str]) -> str:
        header = [f"{FOUND} for the set {self.training_set}.", self.conclusion, *notes]
        lines = [line for each in header for line in comment(each)]
        return "\n".join([*lines, *(self._definitions() if self.passes else ())]) + "\n"

    def _definitions(self) -> Iterator[str]:
        added = {
            step.candidate: f"added {step.gain:.4f} to {self.metric} on the folds, making {step.score:.4f}."
            for step in self.steps
        }
        found, features = f"{FOUND} for {self.training_set}.", with_inputs(self.candidates)
        yield from ["", "features:"] if features else ()
        for each in features:
            how = f"It {added.get(each, 'is an input of another.')}"
            yield from comment(f"{each.describe()} {how}", "  ")
            yield from _block(each.name, {**each.settings, "description": f"{found} {how}"})
            yield ""
        columns = [f"{each.name} {added[each]}" for each in self.candidates if not each.settings]
        settings = self.new_settings | {"description": " ".join([found, self.conclusion, *columns])}
        yield from ["training_sets:", *_block(self.name, settings)]

    def draw(self, figure: Figure) -> None:
        from featurestore.analysis.drawing import BLUE, GREY, first, named_rows

        steps = first(figure, self.steps, 60, "features")
        axes = named_rows(figure, [self.training_set, *(f"+ {step.candidate.name}" for step in steps)])
        scores = [self.start, *(step.score for step in steps)]
        axes.plot(scores, range(len(scores)), "o-", color=BLUE if self.passes else GREY)
        labels = [f"{self.start:.4f}", *(f"{step.score:.4f}  ({step.gain:+.4f})" for step in steps)]
        for line, label in enumerate(labels):
            axes.text(1.01, line, label, transform=axes.get_yaxis_transform(), va="center")
        axes.set_xlabel(f"{self.metric} on the search's folds, as features are added")


def _block(name: str, settings: Mapping[str, Any]) -> list[str]:
    return [f"  {flow(name)}:", *(line for each in settings.items() for line in entry(*each, "    "))]
