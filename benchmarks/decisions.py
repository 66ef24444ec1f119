"""Error rates of `identify` and `verify` over random galleries of real subjects."""

import argparse
import random
import warnings
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import gaittorch
from benchmarks.open_set import claims
from gaittorch.defaults import METHOD
from gaittorch.io.loader import open_directory
from gaittorch.models.registry import make_model
from gaittorch.recognition.enrollment import read_usable_templates

FIRST_SEED = 1000  # the constants were chosen on galleries of lower seeds


class Dataset:
    """The usable templates of some directories, by subject and by a glob on the sequence name."""

    def __init__(self, model, *directories):
        self.rows = [
            (f"{directory.name}/{info.subject}", info.name, template)
            for directory in directories
            for info, template in read_templates(directory, model)
            if template.quality.fault is None
        ]

    def list_subjects(self, glob):
        return sorted({subject for subject, _, _ in self.select(glob)})

    def select(self, glob, subjects=None):
        rows = (row for row in self.rows if fnmatchcase(row[1], glob))
        return [row for row in rows if subjects is None or row[0] in subjects]

    def split(self, gallery_glob, probe_glob, subject_count, generator):
        """A random gallery, and the probes that are not in it."""
        subjects = generator.sample(self.list_subjects(gallery_glob), subject_count)
        gallery = self.select(gallery_glob, subjects)
        enrolled = set(map(id, gallery))
        return gallery, [row for row in self.select(probe_glob) if id(row) not in enrolled]


def read_templates(directory, model):
    return read_usable_templates(open_directory(directory), model.extractor, [])


def blend_geis(geis, count, generator):
    """8-bit GEIs of synthetic subjects: two real ones mixed, and slightly warped."""
    for size in torch.arange(count).split(1000):
        first, second = geis[torch.randint(len(geis), (2, len(size)), generator=generator)]
        mixed = first.lerp(second, torch.rand(len(size), 1, 1, generator=generator))[:, None]
        spread = torch.tensor([[0.05, 0.02, 0.01], [0.02, 0.015, 0.005]])
        warp = torch.eye(2, 3) + spread * torch.randn(len(size), 2, 3, generator=generator)
        grid = F.affine_grid(warp, mixed.shape, align_corners=False)
        yield from F.grid_sample(mixed, grid, align_corners=False)[:, 0].mul(255).round().byte()


def make_shapes_and_noise(generator, count=12):
    y, x = torch.meshgrid(torch.arange(120.0), torch.arange(200.0), indexing="ij")
    across, down = x - 40 - 2 * torch.arange(50.0)[:, None, None], y - 60
    for number in range(count):
        half = 8 + 2 * number
        box = (across.abs() < half) & (down.abs() < 45)
        yield "shapes", box
        yield "shapes", (across / half) ** 2 + (down / 45) ** 2 < 1
        yield "noise", box & (torch.rand(box.shape, generator=generator) < 0.3 + 0.04 * number)


def measure_errors(model, gallery, probes):
    """FPIR, TPIR, FMR, true match rate, and the FMR of the gallery's last subject."""
    model.fit([row[2] for row in gallery], [row[0] for row in gallery])
    templates, expected = [row[2] for row in probes], np.array([row[0] for row in probes])
    names = np.array([x.match for x in gaittorch.identify(model, templates)], dtype=object)
    accepted, _ = claims(model, templates)
    is_own = expected[:, None] == np.array(model.classes_)
    is_mated = is_own.any(1)
    return (
        np.not_equal(names[~is_mated], None).mean(),
        (names == expected)[is_mated].mean(),
        accepted[~is_mated].mean(),
        accepted[is_own].mean(),
        accepted[~is_mated, model.classes_.index(gallery[-1][0])].mean(),
    )


def make_scenarios(a, c, usf, kth):
    """By title, a function from a random generator to a gallery and probes."""

    def mix_cameras(other, gallery_glob, probe_glob, generator):
        gallery, probes = other.split(gallery_glob, probe_glob, 1, generator)
        return c.split("fn0[01]", "*", 9, generator)[0] + gallery, probes

    def add_second_angle(generator):
        gallery, probes = a.split("00_[12]", "45_[34]", 10, generator)
        return gallery + a.select("45_[12]", [generator.choice(gallery)[0]]), probes

    return {
        "CASIA-C, 40 subjects": partial(c.split, "fn0[01]", "*", 40),
        "CASIA-C, 5 subjects": partial(c.split, "fn0[01]", "f?0[03]", 5),
        "CASIA-A side, 10 subjects": partial(a.split, "00_[12]", "00_*", 10),
        "The same, probed at 45 degrees": partial(a.split, "00_[12]", "45_*", 10),
        "The same, with one subject also enrolled at 45 degrees": add_second_angle,
        "USF, 35 subjects": partial(usf.split, "gallery", "*", 35),
        "KTH, 9 subjects, other recordings": partial(kth.split, "outdoor", "[ciz]*", 9),
        "Nine of CASIA-C and one of CASIA-A": partial(mix_cameras, a, "00_[12]", "00_*"),
        "Nine of CASIA-C and one of KTH": partial(mix_cameras, kth, "outdoor", "*"),
    }


def measure_large_gallery(model, a, c, subject_count):
    """The fraction of claims that `verify` accepts, for each kind of probe."""
    generator = torch.Generator().manual_seed(0)
    geis = torch.cat([template.geis.cpu() for *_, template in c.select("fn*")])
    subjects, _, templates = zip(*c.select("fn00"), strict=True)
    blend_count = subject_count - len(subjects)
    model.fit(
        [*templates, *blend_geis(geis, blend_count, generator)], [*subjects, *range(blend_count)]
    )
    probes = {"shapes": [], "noise": []}
    for kind, frames in make_shapes_and_noise(generator):
        # Without the quality check, which alone rejects it, so that the decision is measured.
        probes[kind].append(replace(model.template(frames), quality=gaittorch.Quality()))
    globs = {"another camera": "00_[13]", "oblique": "45_[13]", "frontal": "90_[13]"}
    probes |= {kind: [row[2] for row in a.select(glob)] for kind, glob in globs.items()}
    rates = {kind: claims(model, samples)[0].mean() for kind, samples in probes.items()}
    expected, _, genuine = zip(*c.select("f[qs]*", subjects), strict=True)
    is_own = np.array([[name == other for other in model.classes_] for name in expected])
    return rates | {"genuine claims": claims(model, genuine)[0][is_own].mean()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decisions", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the directory with casia-a, casia-c, casia-c-extra, usf and kth")
    add("--method", default=METHOD)
    add("--galleries", type=int, default=20, help="random galleries for each row")
    add("--subjects", type=int, nargs="*", default=[150, 2000], help="sizes of the large galleries")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*no whole gait cycle")
    model, unaligned = (make_model(options.method, align=align) for align in (True, False))
    a, kth = (Dataset(model, options.data / name) for name in ("casia-a", "kth"))
    c = Dataset(model, options.data / "casia-c", options.data / "casia-c-extra")
    usf = Dataset(unaligned, options.data / "usf")

    print("| Gallery | FPIR | TPIR | FMR | True matches | FMR of the last subject |")
    for title, draw in make_scenarios(a, c, usf, kth).items():
        seeds = range(FIRST_SEED, FIRST_SEED + options.galleries)
        rates = [measure_errors(model, *draw(random.Random(seed))) for seed in seeds]
        cells = (f"{100 * rate:.1f}" for rate in np.nanmean(rates, 0))
        print(f"| {title} |", " | ".join(cells), "|", flush=True)
    for subject_count in options.subjects:
        rates = measure_large_gallery(model, a, c, subject_count)
        cells = (f"{kind} {100 * rate:.2f}" for kind, rate in rates.items())
        print(f"Accepted among {subject_count:,} subjects:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
