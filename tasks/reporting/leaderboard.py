"""Render the ranked finalists for a terminal and as Markdown."""

from collections.abc import Mapping
from dataclasses import dataclass

from plantmodels.evaluation.metrics import compute_mean_and_std
from plantmodels.evaluation.results import EvaluationResult
from tasks.common.console import print_lines, print_table
from tasks.common.formatting import (
    escape_markdown,
    format_hyperparameters,
    format_markdown_table,
)
from tasks.runs.ranking import Finalist

HEADER = ("Finalist", "Seeds", "Val F1 %", "Test F1 %", "Test acc. %", "Standing")


@dataclass(frozen=True)
class Leaderboard:
    """A conclusion, a table of finalists with the best first, notes and links."""

    conclusion: list[str]
    ranked: list[Finalist]
    test_results: Mapping[str, EvaluationResult]  # by MLflow run id
    notes: list[str]
    links: dict[str, str]  # URLs by title; each finalist's name is a title

    def print_to_terminal(self) -> None:
        """Print the leaderboard to standard output."""
        print_lines(["", *self.conclusion])
        rows = [[finalist.name, *self._format_cells(finalist)] for finalist in self.ranked]
        print_table(HEADER, rows)
        hyperparameter_lines = []
        for finalist in self.ranked:
            hyperparameters = _describe_hyperparameters(finalist)
            if hyperparameters:
                hyperparameter_lines.append(f"{finalist.name}: {hyperparameters}")
        link_lines = [f"{title}: {url}" for title, url in self.links.items()]
        for lines in (hyperparameter_lines, self.notes, link_lines):
            if lines:
                print_lines([*lines, ""])

    def to_markdown(self) -> str:
        """Return the leaderboard as Markdown, with each finalist linked to its best run."""
        rows = [
            [
                self._format_link(finalist.name),
                *self._format_cells(finalist),
                escape_markdown(_describe_hyperparameters(finalist)),
            ]
            for finalist in self.ranked
        ]
        finalist_names = {finalist.name for finalist in self.ranked}
        other_links = [
            self._format_link(title) for title in self.links if title not in finalist_names
        ]
        paragraphs = [
            *map(escape_markdown, self.conclusion),
            format_markdown_table([*HEADER, "Setting"], rows),
            *map(escape_markdown, self.notes),
            " · ".join(other_links),
        ]
        return "\n\n".join(paragraphs)

    def _format_link(self, title: str) -> str:
        return f"[{escape_markdown(title)}]({self.links[title]})"

    def _format_cells(self, finalist: Finalist) -> list[str]:
        test_results = [self.test_results[run.mlflow_run_id] for run in finalist.runs]
        return [
            str(len(finalist.runs)),
            _format_metric(finalist.validation, "macro_f1"),
            _format_metric(test_results, "macro_f1"),
            _format_metric(test_results, "accuracy"),
            finalist.standing,
        ]


def _format_metric(results: list[EvaluationResult], metric: str) -> str:
    mean, std = compute_mean_and_std([result.metrics[metric] for result in results])
    if std is None:
        return f"{100 * mean:.1f}"
    return f"{100 * mean:.1f} ± {100 * std:.1f}"


def _describe_hyperparameters(finalist: Finalist) -> str:
    spec = finalist.best_run.spec
    description = format_hyperparameters(spec.hyperparameters)
    return f"{description} (the paper's)" if spec.is_paper_baseline else description
