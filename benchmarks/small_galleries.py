"""How often `verify` and `identify` are right where too few people are enrolled to calibrate."""

import argparse
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch

from benchmarks.fusion import as_gei, templates
from gaittorch import GaitFusion
from gaittorch.models.gait_fusion.network import SIZE
from gaittorch.synthetic.crowd.rendering import (
    FRAMES,
    render_aligned_cycles,
    sample_cameras,
    sample_segmentation_errors,
    sample_subjects,
)
from gaittorch.synthetic.sampling import ParameterSampler

# The walks that are enrolled, and those that are probed.
PROTOCOLS = {
    "CASIA-C": ("casia-c", "fn0[01]", "*"),
    "CASIA-A, side": ("casia-a", "00_[12]", "00_*"),
    "CASIA-A, oblique": ("casia-a", "45_[12]", "45_*"),
    "CASIA-A, frontal": ("casia-a", "90_[12]", "90_*"),
    "USF": ("usf", "gallery", "[AC]"),
    "KTH": ("kth", "outdoor", "[ci]*"),
}
SITES, SITE_PEOPLE = 8, 12  # rendered


def rendered_site(seed, people=SITE_PEOPLE):
    """Enrolled and probed `(template, person)`, all from one camera and one segmenter."""
    generator = torch.Generator().manual_seed(seed)
    walkers, dice = sample_subjects(people, 4, generator), ParameterSampler(1, generator)
    site = sample_cameras(dice) | sample_segmentation_errors(dice, FRAMES)
    del site["phase"], site["mask_noise"]
    walkers |= {name: trait.expand_as(walkers[name]) for name, trait in site.items()}
    model, cycles = GaitFusion(align=False), render_aligned_cycles(walkers, FRAMES, SIZE)
    walks = [(model.template(cycle.repeat(3, 1, 1)), n // 4) for n, cycle in enumerate(cycles)]
    return walks[0::4] + walks[1::4], walks[2::4] + walks[3::4]


def real_site(data, folder, enrolled, probed):
    walks = templates(data / folder)
    chosen = [walk for walk in walks if fnmatchcase(walk.name, enrolled)]
    others = [walk for walk in walks if fnmatchcase(walk.name, probed) and walk not in chosen]
    return [[(walks[walk], walk.subject) for walk in part] for part in (chosen, others)]


def trials(gallery, probes, size):
    """With everyone enrolled in turn, `size` at a time: the scores of the claims that are true and
    false, and the best scores of strangers' walks. A walk that is not fit scores 0."""
    people, model = sorted({person for _, person in gallery}), GaitFusion(align=False)
    batch = model.extractor.extract_batch([template for template, _ in probes], "probe")
    truth = np.array([person for _, person in probes])
    is_fit = np.array([template.quality.fault is None for template, _ in probes])[:, None]
    for start in range(0, len(people) - size + 1, size):
        model.fit(*zip(*(x for x in gallery if x[1] in people[start : start + size]), strict=True))
        model.get_normalizer()
        claimed, named = (model.gallery_.search(batch, size, u)[0] for u in ("verify", "identify"))
        is_own = np.array(model.classes_)[claimed.subjects] == truth[:, None]
        scores, best = (found.scores.numpy() * is_fit for found in (claimed, named))
        yield scores[is_own], scores[~is_own.any(1)].ravel(), best[~is_own.any(1), 0]


def rates(sites, size):
    """At the default thresholds, and at the one that accepts exactly 1% of these false claims."""
    found = [trial for site in sites for trial in trials(*site, size)]
    true, false, best = map(np.concatenate, zip(*found, strict=True))
    exact = np.quantile(false, 0.99)
    return (false > 0.99).mean(), (true > 0.99).mean(), (best > 0.95).mean(), (true > exact).mean()


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.small_galleries", description=__doc__
    )
    parser.add_argument("data", type=Path, help="the folder with usf, kth, casia-a and casia-c")
    parser.add_argument("--people", type=int, default=1, help="in each gallery, at most 4")
    parser.add_argument("--geis", action="store_true", help="as ready GEIs")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*no whole gait cycle")
    print("| | False claims accepted | True claims accepted | Strangers named | True at 1% false |")
    print("|---|--:|--:|--:|--:|")
    sets = {"Rendered": [*map(rendered_site, range(SITES))]}
    sets |= {name: [real_site(options.data, *protocol)] for name, protocol in PROTOCOLS.items()}
    for name, sites in sets.items():
        if options.geis:
            sites = [[[(as_gei(t), who) for t, who in part] for part in site] for site in sites]
        figures = (f"{100 * rate:.1f}" for rate in rates(sites, options.people))
        print(f"| {name} |", " | ".join(figures), "|", flush=True)


if __name__ == "__main__":
    main()
