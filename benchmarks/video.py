"""Video benchmarks: accuracy on real videos, memory on a long one, and speed on a large one."""

import argparse
import tempfile
from collections import defaultdict
from fractions import Fraction

import av
import numpy as np

from benchmarks import inputs
from benchmarks.commands import get_data_directory, run_python
from benchmarks.jobs import Job, UnavailableError
from gaittorch.io.frames import read_sample
from gaittorch.models.gait_fusion.model import GaitFusion
from gaittorch.synthetic.person import Person
from gaittorch.synthetic.video import Walker, render_video
from gaittorch.video import read_video
from gaittorch.video.decoding import FrameBatch, open_source, read_batches
from gaittorch.video.segmentation import subtract_background
from gaittorch.walks.passes import find_passes

KTH_PROBES = ("zoom", "clothes", "indoor")
COUNT_TRACKLETS_SCRIPT = """
import sys, gaittorch.video
print(sum(1 for _ in gaittorch.video.read_video(sys.argv[1], device=sys.argv[2])))
"""


def evaluate_kth(device=None):
    """Return each probe condition's rank-1 rate and tracklet count, with `outdoor` enrolled."""
    tracklets = defaultdict(list)
    for path in sorted(get_data_directory("kth").glob("*/*.mp4")):
        tracklets[path.stem] += [
            (p.frames, path.parent.name) for p in read_video(path, device=device)
        ]
    model = GaitFusion(device=device).fit(*zip(*tracklets["outdoor"], strict=True))
    rates = {}
    for name in KTH_PROBES:
        sequences, subjects = zip(*tracklets[name], strict=True)
        rates[name] = np.equal(model.predict(sequences), subjects).mean(), len(sequences)
    return rates


def identify_casia_b(device=None):
    """Identify the tracklets of each video of subject 001 in a gallery of precomputed GEIs."""
    geis = sorted(get_data_directory("casia-b-gei").glob("*/*.png"))
    model = GaitFusion(device=device).fit(
        [read_sample(p) for p in geis], [p.parent.name for p in geis]
    )
    return {
        path.stem: [
            model.predict([tracklet.frames])[0] for tracklet in read_video(path, device=device)
        ]
        for path in sorted(get_data_directory("casia-b-video").glob("*.avi"))
    }


def write_looped_video(clip, repeat_count):
    """Write a file that repeats `clip`, without encoding it again."""
    path = clip.with_stem(f"{repeat_count}-times")
    with av.open(path, "w") as output:
        for repeat in range(repeat_count):
            with av.open(clip) as source:
                stream = source.streams.video[0]
                copy = output.streams[0] if repeat else output.add_stream_from_template(stream)
                length = round(stream.frames / Fraction(25) / stream.time_base)
                for packet in source.demux(stream):
                    if packet.size:
                        packet.pts += repeat * length
                        packet.dts += repeat * length
                        packet.stream = copy
                        output.mux(packet)
    return path


def measure_memory(minutes=60, device="cpu", size=(180, 320), seconds=20):
    """Return the tracklet count and the peak bytes for videos of 1 and of `minutes` minutes."""
    clip = inputs.make_temporary_directory() / "clip.mp4"
    render_video(clip, [Walker(Person())], size=size, seconds=seconds)
    runs = (
        run_python(
            "-c", COUNT_TRACKLETS_SCRIPT, write_looped_video(clip, round(60 * m / seconds)), device
        )
        for m in (1, minutes)
    )
    return [(int(run.answer), run.peak_bytes) for run in runs]


def make_video_job(device, size=(1080, 1920), crossing_count=3, subject_count=5):
    """Time identification from a file, in which an enrolled subject is nearly always in view."""
    try:
        import cv2
    except ImportError as error:
        raise UnavailableError("OpenCV is not installed") from error
    model, path = _make_model_and_video(device, size, crossing_count, subject_count)

    def decode(callback=lambda frame: None):
        with av.open(path) as source:
            source.streams.video[0].codec_context.thread_type = "AUTO"
            return len([callback(frame) for frame in source.decode(video=0)])

    # MOG2 is timed alone, on one second of decoded frames that is repeated.
    count, frames = decode(), []
    decode(lambda frame: len(frames) < 25 and frames.append(frame.to_ndarray(format="bgr24")))

    def run_mog2():
        subtractor = cv2.createBackgroundSubtractorMOG2()
        for index in range(count):
            subtractor.apply(frames[index % len(frames)])

    return Job(
        f"{count} frames of {size[0]}p H.264, from the file to a name",
        lambda: model.predict([tracklet.frames for tracklet in read_video(path, device=device)]),
        run_mog2,
        "OpenCV's MOG2 alone",
        tolerance=None,
        check=lambda names: list(names) == [0] * crossing_count,
        further={"decoding alone": decode},
    )


def make_decoded_job(device, size=(720, 1280), crossing_count=6, subject_count=5):
    """Time identification from frames that are already decoded into host memory."""
    model, path = _make_model_and_video(device, size, crossing_count, subject_count)
    with open_source(path) as source:
        decoded = list(read_batches(source, path.name))

    def identify():
        batches = (FrameBatch(frames.to(device), times) for frames, times in decoded)
        segmented = subtract_background(batches, path.name)
        tracklets = find_passes((masks, batch.times) for batch, masks in segmented)
        return model.predict(
            [tracklet.frames for tracklet in tracklets if tracklet.dropped is None]
        )

    count = sum(len(batch.times) for batch in decoded)
    title = f"{count} decoded frames of {size[0]}p, to a name"
    return Job(title, identify, check=lambda names: list(names) == [0] * crossing_count)


def _make_model_and_video(device, size, crossing_count, subject_count):
    directory = inputs.make_temporary_directory()
    subjects, gallery = [Person(index) for index in range(subject_count)], []
    for seed, person in enumerate(subjects):
        render_video(directory / "enrolled.mp4", [Walker(person)], seed=seed)
        gallery.append(next(read_video(directory / "enrolled.mp4", device=device)).frames)
    render_video(directory / "clip.mp4", [Walker(subjects[0])], size=size, seed=9)
    model = GaitFusion(device=device).fit(gallery, range(len(subjects)))
    return model, write_looped_video(directory / "clip.mp4", crossing_count)


JOBS = {"video": make_video_job, "video-decoded": make_decoded_job}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.video", description=__doc__)
    checks = ["kth", "casia-b", "memory"]
    parser.add_argument("--checks", nargs="+", choices=checks, default=checks)
    parser.add_argument("--minutes", type=int, default=60, help="of the long recording")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print("| Check | Result |\n|---|---|")
    if "kth" in options.checks:
        rates = evaluate_kth(options.device)
        for name, (rate, count) in rates.items():
            print(f"| KTH `{name}` | rank-1 {100 * rate:.0f}% of {count} passes |")
        mean, total = np.mean([r for r, _ in rates.values()]), sum(n for _, n in rates.values())
        print(f"| KTH, all three | mean rank-1 {100 * mean:.1f}%, {total} passes |", flush=True)
    if "casia-b" in options.checks:
        for name, labels in identify_casia_b(options.device).items():
            print(f"| CASIA-B `{name}` | {', '.join(labels) or 'nobody'} |", flush=True)
    if "memory" in options.checks:
        with tempfile.TemporaryDirectory() as tempfile.tempdir:
            results = measure_memory(options.minutes, options.device)
        for minutes, (tracklets, peak) in zip((1, options.minutes), results, strict=True):
            print(f"| {minutes} min, {tracklets} passes | peak {peak / 2**20:.0f} MiB |")


if __name__ == "__main__":
    main()
