"""Ablation of `GaborBands`: rank-1 on real data, with one component changed at a time."""

import argparse
import statistics
import warnings
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

import gaittorch
from gaittorch import IOSPM, VIMGR, GaborBands
from gaittorch.io.index import index_dataset
from gaittorch.models.gabor_bands import metric
from gaittorch.models.gabor_bands import model as model_module
from gaittorch.models.gabor_bands.features import PoseEncoder
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from gaittorch.models.iospm.model import SilhouetteEncoder
from gaittorch.retrieval.metrics import compute_ranks

# Each column is the mean over its pairs of a gallery and probes.
PROTOCOLS = {
    "USF": ("usf", [("gallery", probes) for probes in "ACDF"]),
    "CASIA-C": ("casia-c", [("fn00", "*")]),
    "CASIA-C, bag enrolled": ("casia-c", [("fb00", "f[nqs]*")]),
    "CASIA-A, reversed": ("casia-a", [("*_[13]", "*_[24]")]),
    "CASIA-A, across views": ("casia-a", [("00_[13]", "45_[13]"), ("45_[13]", "00_[13]")]),
    "The same, takes 2 and 4": ("casia-a", [("00_[24]", "45_[24]"), ("45_[24]", "00_[24]")]),
}
FUSION_WEIGHT = 0.25  # of another method's z-scores


class PoseAndFrameEncoder(PoseEncoder):
    """Its templates serve every method."""

    names = ("poses", "frames")

    def forward(self, sequences):
        return {**super().forward(sequences), **SilhouetteEncoder()(sequences)}


@cache
def load_templates(directory):
    recognizer = gaittorch.Recognizer(PoseAndFrameEncoder(), align=directory.name != "usf")
    infos = index_dataset(directory).walks
    return {info: recognizer.template(gaittorch.read_sequence(info.path)) for info in infos}


def make_scorer(make_model, convert=lambda template: template):
    def score(gallery, labels, views, probes):
        fitted = make_model().fit(map(convert, gallery), labels, views)
        return fitted.decision_function(map(convert, probes))

    return score


def make_patched_scorer(owner, **values):
    def score(*arguments):
        with patch.multiple(owner, **values):
            return make_scorer(GaborBands)(*arguments)

    return score


def make_fused_scorer(other):
    def score(*arguments):
        base, added = make_scorer(GaborBands)(*arguments), other(*arguments)
        return compute_z_scores(base) + FUSION_WEIGHT * compute_z_scores(added)

    return score


def compute_z_scores(scores):
    return (scores - scores.mean(1, keepdim=True)) / scores.std(1, keepdim=True)


def score_motion(gallery, labels, views, probes):
    """Return minus IOSPM's mean motion distance to each subject's nearest sequence."""
    fitted = IOSPM(dense=True).fit(gallery, labels, views)
    distances = fitted.match(probes).distances[..., 1:].mean(2).nan_to_num(torch.inf)
    subject_indices = fitted.gallery_.store.subjects.codes
    nearest = [
        distances[:, subject_indices == subject].amin(1) for subject in range(len(fitted.classes_))
    ]
    return -torch.stack(nearest, dim=1)


def make_scorer_without(*names):
    return make_scorer(
        lambda: GaborBands(ignore=[name for name in NUISANCE_TRANSFORMS if name not in names])
    )


def make_single_band(layout):
    return layout._replace(band_rows=layout.rows)


VARIANTS = {
    "`GaborBands`": make_scorer(GaborBands),
    "No simulated change": make_scorer_without(*NUISANCE_TRANSFORMS),
    **{f"No simulated {name}": make_scorer_without(name) for name in NUISANCE_TRANSFORMS},
    "No poses, as with ready GEIs": make_scorer(
        GaborBands, lambda x: replace(x, tensors={"geis": x.geis})
    ),
    "One band": make_patched_scorer(
        model_module,
        SHAPE=make_single_band(model_module.SHAPE),
        POSES=make_single_band(model_module.POSES),
    ),
    "Bands weighted alike": make_patched_scorer(metric, INVERSE_TEMPERATURE=0.01),
    "VI-MGR's mirror rule": make_patched_scorer(
        model_module.BandMatcher, mirror_rule=gaittorch.Matcher.mirror_rule
    ),
    "Plus VI-MGR's ensemble": make_fused_scorer(make_scorer(VIMGR)),
    "Plus IOSPM's motion": make_fused_scorer(score_motion),
    "VI-MGR alone": make_scorer(VIMGR),
}


def rank1(scorer, templates, gallery_glob, probe_glob):
    """Return the rank-1 rate. `templates` maps each sequence's metadata to its template."""
    gallery = [info for info in templates if fnmatchcase(info.name, gallery_glob)]
    subjects = sorted({info.subject for info in gallery})
    probes = [
        info
        for info in templates
        if fnmatchcase(info.name, probe_glob) and info not in gallery and info.subject in subjects
    ]
    scores = scorer(
        [templates[info] for info in gallery],
        [info.subject for info in gallery],
        [info.view for info in gallery],
        [templates[info] for info in probes],
    )
    truth = torch.tensor([subjects.index(info.subject) for info in probes], device=scores.device)
    return float((compute_ranks(scores, truth) == 1).double().mean())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with usf, casia-a and casia-c")
    data_directory = parser.parse_args().data
    warnings.filterwarnings("ignore", ".*no whole gait cycle")
    print("| |", " | ".join(PROTOCOLS), "|\n|---" + "|--:" * len(PROTOCOLS) + "|")
    for name, scorer in VARIANTS.items():
        rates = [
            statistics.fmean(
                rank1(scorer, load_templates(data_directory / directory), *pair) for pair in pairs
            )
            for directory, pairs in PROTOCOLS.values()
        ]
        print(f"| {name} |", " | ".join(f"{100 * rate:.1f}" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    main()
