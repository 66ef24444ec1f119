"""Generate the manual's figures in docs/pictures, from synthetic subjects."""

from contextlib import chdir
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from matplotlib.figure import Figure
from PIL import Image

import gaittorch
from gaittorch.defaults import SCALES
from gaittorch.models.gabor_bands.nuisance import NUISANCE_TRANSFORMS
from gaittorch.models.gait_fusion.network import compute_feature_maps
from gaittorch.models.iospm.orientation import compute_oriented_images
from gaittorch.reports.sequence_inspection import ARROWS, compute_band_images, draw_bands
from gaittorch.synthetic.crowd.rendering import FRAMES, render_aligned_cycles, sample_subjects
from gaittorch.synthetic.person import Person, render_walk
from gaittorch.synthetic.video import write_demo_videos
from gaittorch.transforms.cycles import find_sequence_cycles
from gaittorch.video import read_masks
from gaittorch.views import entropy_image, leg_region

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "pictures"
FIGURE_WIDTH = 9  # inches, at 100 pixels each
COLOR_COUNT = 64  # keeps the files small


def save_figure(name, figure):
    buffer = BytesIO()
    figure.savefig(buffer, dpi=100, bbox_inches="tight")
    save_quantized(buffer, name)


def save_quantized(source, name):
    with Image.open(source) as image:
        quantized = image.convert("RGB").quantize(COLOR_COUNT, Image.Quantize.MAXCOVERAGE)
    quantized.save(OUTPUT_DIRECTORY / f"{name}.png", optimize=True)


def make_panels(rows, columns, height, **options):
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def show_image(axes, image, title, **options):
    axes.imshow(image, cmap="gray", vmin=0, **options)
    axes.set_title(title, fontsize=10)
    axes.axis("off")


def plot_pipeline(video, result):
    midpoint = (result.start + result.end) / 2
    for (frames, times), masks in read_masks(video):
        if times[-1] >= midpoint:
            frame, mask = frames[-1].permute(1, 2, 0), masks[-1]
            break
    aligned = gaittorch.align(next(gaittorch.read_video(video)).frames)
    gei = gaittorch.cycle_geis(aligned, gaittorch.gait_period(aligned))[0]
    stages = {
        "Video": frame,
        "Masks": mask,
        "Aligned sequence": torch.cat(list(aligned[20:29:4]), dim=1),
        "Template": gei,
    }
    widths = [image.shape[1] / image.shape[0] for image in stages.values()]
    figure, axes = make_panels(1, 5, 1.5, width_ratios=[*widths, 1.5], gridspec_kw={"wspace": 0.14})
    for panel, (title, image) in zip(axes, stages.items(), strict=False):
        show_image(panel, image, title)
        arrow = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "center"}
        panel.annotate("→", (1, 0.5), (3, 0), fontsize=16, in_layout=False, **arrow)
    names, scores = zip(*result.candidates[:4], strict=True)
    axes[-1].barh(names, scores, color=["C0", *3 * ["0.7"]])
    axes[-1].axvline(result.threshold, color="C3")
    axes[-1].set_xticks([result.threshold], ["threshold"])
    axes[-1].invert_yaxis()
    axes[-1].set_title("Scores", fontsize=10)
    return figure


def plot_alignment(raw, aligned, gei):
    frame_indices = range(0, 12, 4)
    ratios = [raw.shape[2] / raw.shape[1]] * len(frame_indices) + [gei.shape[1] / gei.shape[0]] * 4
    figure, axes = make_panels(1, len(ratios), 1.7, width_ratios=ratios)
    for column, index in enumerate(frame_indices):
        show_image(axes[column], raw[index], f"Raw, frame {index}")
        show_image(axes[len(frame_indices) + column], aligned[index], f"Aligned, {index}")
    show_image(axes[-1], gei, "GEI")
    return figure


def plot_gabor_bands(aligned, cycles):
    images = compute_band_images(aligned, cycles)
    figure, (top, bottom) = make_panels(2, 9, 3.6)
    for axes, (title, image) in zip(top, images.items(), strict=False):
        show_image(axes, image, title.replace("texture ", "texture,\n"), extent=(0, 22, 32, 0))
    draw_bands(top[-1])
    top[-1].tick_params(axis="x", labelsize=7)
    for axes, (name, transform) in zip(bottom, NUISANCE_TRANSFORMS.items(), strict=True):
        show_image(axes, transform(images["shape"][None], -1)[0], name)
    return figure


def plot_fusion():
    subject_count, sequences_per_subject = 4, 4
    subjects = sample_subjects(
        subject_count, sequences_per_subject, torch.Generator().manual_seed(3)
    )
    frames = render_aligned_cycles(subjects, FRAMES, (128, 88))
    figure = Figure(figsize=(FIGURE_WIDTH, 2.9), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1, 1.5])
    for number, (axes, subject_frames) in enumerate(
        zip(top.subplots(1, subject_count), frames.split(sequences_per_subject), strict=True), 1
    ):
        show_image(
            axes, torch.cat(list(subject_frames[:, 0]), dim=1), f"Synthetic subject {number}"
        )
    side_view_index = int(subjects["view"].sin().argmax())
    mean, *changes = compute_feature_maps(frames[side_view_index, None])[0]
    titles = ["Mean", "Legs apart", "Legs opening"]
    for axes, image, title in zip(
        bottom.subplots(1, 3), [mean, *(x + 0.5 for x in changes)], titles, strict=True
    ):
        show_image(axes, image, title, vmax=1)
    return figure


def plot_vimgr(gei):
    blurred = gaittorch.multiscale_image(gei).chunk(len(SCALES), dim=1)
    figure, axes = make_panels(1, 2 + len(SCALES), 2.6)
    show_image(axes[0], gei, "GEI")
    show_image(axes[1], entropy_image(leg_region(gei)), "Entropy of the legs")
    for panel, scale, image in zip(axes[2:], SCALES, blurred, strict=True):
        show_image(panel, image, f"Blurred at scale {scale:g}", vmax=1)
    return figure


def plot_iospm(aligned, cycles):
    flow = gaittorch.pseudo_motion(aligned)
    moving = torch.ones(len(flow), dtype=torch.bool)
    oriented = compute_oriented_images(flow, moving, cycles.spans).mean(0)
    figure, (top, bottom) = make_panels(2, len(ARROWS), 3.6)
    y, x = torch.meshgrid(*(torch.arange(0, size, 5) for size in flow.shape[2:]), indexing="ij")
    for column, axes in enumerate(top):
        index = 20 + 2 * column
        show_image(axes, 1 - aligned[index] / 5, f"Frame {index}")
        inside = aligned[index, y, x] > 0.5
        flow_x, flow_y = flow[index, :, y, x][:, inside]
        arrows = {"angles": "xy", "scale_units": "xy", "scale": 0.25, "width": 0.012}
        axes.quiver(x[inside], y[inside], flow_x, flow_y, color="C3", **arrows)
    for axes, arrow, image in zip(bottom, ARROWS, oriented, strict=True):
        show_image(axes, image, f"Speed {arrow}", vmax=0.6 * float(oriented.max()))
    return figure


def main():
    raw = render_walk(Person(), frames=64, height=110, noise=0.4)
    aligned = gaittorch.align(raw)
    period = gaittorch.gait_period(aligned)
    gei, cycles = (
        gaittorch.cycle_geis(aligned, period)[0],
        find_sequence_cycles(aligned[:-1], period),
    )
    save_figure("alignment", plot_alignment(raw, aligned, gei))
    save_figure("gabor-bands", plot_gabor_bands(aligned[:-1], cycles))
    save_figure("fusion", plot_fusion())
    save_figure("vi-mgr", plot_vimgr(gei))
    save_figure("iospm", plot_iospm(aligned, cycles))

    with TemporaryDirectory() as directory, chdir(directory):  # so that titles show short paths
        clips, explanation_path = write_demo_videos(Path("videos")), Path("why.png")
        model = gaittorch.enroll(clips.staff, "staff.gait", method="bands").model
        result, _ = gaittorch.identify(model, clips.corridor, explain=explanation_path)
        save_quantized(explanation_path, "explain")
        save_figure("data-path", plot_pipeline(clips.corridor, result))


if __name__ == "__main__":
    main()
