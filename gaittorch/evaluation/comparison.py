"""Evaluate several methods on the same probes, and test each pair's difference in rank-1."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass
from itertools import combinations, count
from typing import Any

import torch

from gaittorch.errors import GaitError
from gaittorch.evaluation.evaluator import EvaluationOptions, evaluate_models
from gaittorch.evaluation.results import Evaluation
from gaittorch.io.index import SkippedFile
from gaittorch.models.base import Recognizer
from gaittorch.models.registry import Method, make_model
from gaittorch.retrieval.metrics import Interval
from gaittorch.retrieval.ranking import is_rated
from gaittorch.retrieval.scores import Retrieval
from gaittorch.retrieval.statistics import run_paired_test

type Result = Evaluation | Retrieval


@dataclass(frozen=True)
class MethodPair:
    """The rank-1 rate of method `a` minus that of `b`, on the probes that count for both.

    Attributes:
        ci, p: The 95% interval and the two-sided p-value, corrected for the number of pairs.
        probes, people: The number of those probes, and of their subjects.
    """

    a: str
    b: str
    difference: float
    ci: Interval
    p: float
    probes: int
    people: int


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each method's result by name, and the test of each pair, in the order given."""

    results: dict[str, Result]
    pairs: list[MethodPair]

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """The results that come from `evaluate`."""
        return {name: r for name, r in self.results.items() if isinstance(r, Evaluation)}

    @property
    def skipped(self) -> list[SkippedFile]:
        """The sequences that at least one method could not use."""
        return list(dict.fromkeys(entry for r in self.evaluations.values() for entry in r.skipped))

    @property
    def poor(self) -> list[SkippedFile]:
        """The sequences that were scored but fail a quality check."""
        entries = (entry for result in self.evaluations.values() for entry in result.poor)
        return list({entry.path: entry for entry in entries}.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the results and the pairs, for `json.dumps`."""
        results = {name: result.to_dict() for name, result in self.results.items()}
        return {"results": results, "pairs": [asdict(pair) for pair in self.pairs]}


def compare(
    data: str | os.PathLike[str], methods: Iterable[Method] | Mapping[str, Method], **options: Any
) -> Comparison:
    """Evaluate several methods in one pass over a directory, and test their rank-1 differences.

    Args:
        data: The directory that contains the subjects' directories.
        methods: Two or more values of `evaluate`'s `method`, or a dict of them by name. In a list,
            a second model with the same name is called "name (2)".
        **options: Those of `evaluate`. A method parameter goes to every method that has it.

    Returns:
        Each method's `evaluate` result in `results`, and the tests in `pairs`.

    Raises:
        GaitError: If there are fewer than two methods, if none has a given parameter, or as in
            `evaluate`.
    """
    settings = {name: options[name] for name in options if name not in EvaluationOptions._fields}
    models = _make_models(_name_methods(methods), settings, options.get("seed"))
    results = evaluate_models(
        data, list(models.values()), EvaluationOptions.from_arguments(options)
    )
    return compare_results(dict(zip(models, results, strict=True)))


def compare_results(results: Mapping[str, Result]) -> Comparison:
    """Test the rank-1 difference of each pair of results, with subjects as the independent unit.

    Args:
        results: Results of `evaluate`, `evaluate_embeddings` or `evaluate_scores`, by method name.
            Two of `evaluate` are paired by path. Any others need the same probes in the same order.

    Returns:
        The results, and each pair's difference with its confidence interval and p-value.

    Raises:
        GaitError: If two results differ in their `rule`, or their probes cannot be paired.

    Examples:
        >>> from gaittorch import evaluate_scores
        >>> scores, labels = torch.eye(8), range(8)
        >>> right, wrong = (evaluate_scores(s, labels, labels) for s in (scores, -scores))
        >>> [pair] = compare_results({"right": right, "wrong": wrong}).pairs
        >>> pair.difference, pair.p < 0.05
        (1.0, True)
    """
    if not (isinstance(results, Mapping) and results):
        raise GaitError(
            f"results must be a non-empty dict by method name, not this {type(results).__name__}"
        )
    named = {str(name): result for name, result in results.items()}
    for name, result in named.items():
        if not isinstance(result, Evaluation | Retrieval):
            raise GaitError(
                f"results[{name!r}] is a {type(result).__name__}, not a result of evaluate, "
                "evaluate_embeddings or evaluate_scores"
            )
    pairs = list(combinations(named, 2))
    return Comparison(named, [_test_pair(a, b, named, len(pairs)) for a, b in pairs])


def _name_methods(methods: Iterable[Method] | Mapping[str, Method]) -> dict[str, Method]:
    named: dict[str, Method] = {}
    if isinstance(methods, Mapping):
        named = dict(methods)
    elif isinstance(methods, Iterable) and not isinstance(methods, str):
        methods = list(methods)
        name_counts = Counter(method for method in methods if isinstance(method, str))
        if duplicates := [name for name, name_count in name_counts.items() if name_count > 1]:
            raise GaitError(f"the method {duplicates[0]} is given twice")
        for method in methods:
            name = method if isinstance(method, str) else make_model(method).name
            candidates = (name if n == 1 else f"{name} ({n})" for n in count(1))
            unused = (c for c in candidates if c not in named)
            named[next(c for c in unused if c == method or c not in name_counts)] = method
    if len(named) < 2:
        raise GaitError("compare needs two or more methods; for one, use evaluate")
    return named


def _make_models(
    methods: dict[str, Method], settings: dict[str, Any], seed: int | None
) -> dict[str, Recognizer]:
    device = settings.get("device")
    models = {name: make_model(method, device=device) for name, method in methods.items()}
    accepted = {name: settings.keys() & model.get_params() for name, model in models.items()}
    if unknown := sorted(set(settings).difference(["device"], *accepted.values())):
        raise GaitError(f"none of {', '.join(models)} has the setting {', '.join(unknown)}")
    return {
        name: make_model(model, seed=seed, **{key: settings[key] for key in accepted[name]})
        for name, model in models.items()
    }


def _test_pair(a: str, b: str, results: dict[str, Result], pair_count: int) -> MethodPair:
    result_a, result_b = results[a], results[b]
    if result_a.rule != result_b.rule:
        raise GaitError(
            f"{a} and {b} count ranks by different rules: {result_a.rule!r}, {result_b.rule!r}"
        )
    if isinstance(result_a, Evaluation) and isinstance(result_b, Evaluation):
        index_a, index_b = _index_probes(result_a), _index_probes(result_b)
        row_pairs = [(row, index_b[key]) for key, row in index_a.items() if key in index_b]
    elif list(map(str, result_a.labels)) == list(map(str, result_b.labels)):
        row_pairs = [(row, row) for row in range(len(result_a.labels))]
    else:
        raise GaitError(f"{a} and {b} need the same probes in one order, but their labels differ")
    rows_a, rows_b = torch.tensor(row_pairs, dtype=torch.long, device="cpu").view(-1, 2).T
    rank_a, rank_b = result_a.outcomes.rank.cpu()[rows_a], result_b.outcomes.rank.cpu()[rows_b]
    mask = is_rated(rank_a, result_a.rule) & is_rated(rank_b, result_b.rule)
    if not mask.any():
        raise GaitError(f"{a} and {b} have no probe in common")
    subjects = result_a.outcomes.subject.cpu()[rows_a[mask]]
    test = run_paired_test(rank_a[mask] == 1, rank_b[mask] == 1, subjects, pair_count)
    return MethodPair(a, b, *test, len(subjects), len(subjects.unique()))


def _index_probes(result: Evaluation) -> dict[Hashable, int]:
    """Map a key that does not depend on the method to each probe's row."""
    is_cross_view = result.protocol["views"] == "cross"
    return {
        (probe.path, probe.time_range, probe.condition, is_cross_view and probe.gallery_view): row
        for row, probe in enumerate(result.probes)
    }
