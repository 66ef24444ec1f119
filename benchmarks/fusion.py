"""What each part of `GaitFusion` is worth: rank-1 on real data, with that part changed."""

import argparse
import statistics
import warnings
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks.ablation import make_scorer, rank1
from gaittorch import GaborBands, GaitFusion
from gaittorch.io.loader import open_directory


def both_ways(*pairs):
    return [way for pair in pairs for way in (pair, pair[::-1])]


# Each column is the mean over its pairs of a gallery and probes.
PROTOCOLS = {
    "A, oblique": ("casia-a", both_ways(("00_[13]", "45_[13]"), ("00_[24]", "45_[24]"))),
    "A, frontal": ("casia-a", both_ways(("90_*", "00_*"), ("90_*", "45_*"))),
    "A, reversed": ("casia-a", [("*_[13]", "*_[24]")]),
    "USF": ("usf", [("gallery", probes) for probes in "ACDF"]),
    "KTH": ("kth", [("outdoor", probes) for probes in ("zoom", "clothes", "indoor")]),
    "C": ("casia-c", [("fn00", "*")]),
    "C, bag": ("casia-c", [("fb00", "f[nqs]*")]),
}


def as_gei(template):
    return replace(template, tensors={"geis": template.geis.mean(0, keepdim=True)})


def variants(weights):
    fusion = partial(GaitFusion, weights=weights)
    return {
        "`GaitFusion`": make_scorer(fusion),
        "`GaborBands`": make_scorer(GaborBands),
        "The bands alone, with reframing": make_scorer(partial(fusion, network_share=0)),
        "The network alone": make_scorer(partial(fusion, network_share=1)),
        "A fixed share of 0.06": make_scorer(partial(fusion, network_share=0.06)),
        "A fixed share of 0.26": make_scorer(partial(fusion, network_share=0.26)),
        "Ready GEIs: `GaitFusion`": make_scorer(fusion, as_gei),
        "Ready GEIs: `GaborBands`": make_scorer(GaborBands, as_gei),
        "Ready GEIs: the network alone": make_scorer(partial(fusion, network_share=1), as_gei),
    }


@cache
def templates(folder):
    extractor = GaitFusion(align=folder.name != "usf").extractor
    return dict(open_directory(folder).read_templates(extractor, []))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with usf, kth, casia-a and casia-c")
    parser.add_argument("--weights", help="default: the shipped ones")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*no whole gait cycle")
    print("| |", " | ".join(PROTOCOLS), "|\n|---" + "|--:" * len(PROTOCOLS) + "|")
    for name, scores_of in variants(options.weights).items():
        rates = [
            statistics.fmean(rank1(scores_of, templates(options.data / folder), *p) for p in pairs)
            for folder, pairs in PROTOCOLS.values()
        ]
        print(f"| {name} |", " | ".join(f"{100 * rate:.1f}" for rate in rates), "|", flush=True)


if __name__ == "__main__":
    main()
