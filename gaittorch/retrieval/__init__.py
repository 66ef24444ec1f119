"""Recognition metrics for any score matrix or embeddings."""

from gaittorch.retrieval.accumulator import CrossViewTable, Rates
from gaittorch.retrieval.ranking import Rule
from gaittorch.retrieval.scores import Retrieval, evaluate_embeddings, evaluate_scores

__all__ = [
    "CrossViewTable",
    "Rates",
    "Retrieval",
    "Rule",
    "evaluate_embeddings",
    "evaluate_scores",
]
