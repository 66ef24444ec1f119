"""Tabulate the open-set error rates of several methods on one data set."""

import argparse

import torch

from gaittorch import evaluate
from gaittorch.defaults import METHOD
from gaittorch.evaluation.open_set import search_gallery
from gaittorch.evaluation.tables import make_open_set_table
from gaittorch.models.registry import make_model


def claims(model, templates):
    """Return `(P, C)` bool arrays: whether `verify` accepts each claim, and has a score for it."""
    subject_count = len(model.classes_)
    candidates, scores, is_accepted, _ = search_gallery(model, templates, subject_count, "verify")
    counts = torch.zeros_like(candidates)
    # Padding repeats a candidate's index, so the columns are added and not assigned.
    masks = (counts.scatter_add(1, candidates, x.long()) > 0 for x in (is_accepted, scores > 0))
    return tuple(mask.numpy() for mask in masks)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.open_set", description=__doc__)
    parser.add_argument("data", help="the directory that contains the subjects' directories")
    parser.add_argument("--methods", nargs="+", default=[METHOD])
    parser.add_argument("--gallery", help="default: the data set's usual gallery")
    parser.add_argument("--fpir", type=float, help="default: as for enroll")
    parser.add_argument("--device", help="default: cuda if present")
    options = parser.parse_args()
    for index, method in enumerate(options.methods):
        model = make_model(method, seed=0, device=options.device)
        model.set_target_rates(options.fpir, None)
        result = evaluate(options.data, method=model, gallery=options.gallery, open_set=True)
        title, headings, (_, [overall]), _ = make_open_set_table(result.open_set)
        if index == 0:
            print(f"{title}\n\n| Method | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
        cells = (" ".join(cell.split()) for cell in overall[1:])
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
