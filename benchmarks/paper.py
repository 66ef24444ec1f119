"""The timed job in section 4.4 of the VI-MGR paper: 52.82 s in Matlab R2010b on a 2.93 GHz i7."""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import loadmat, savemat

from benchmarks import inputs
from benchmarks.baselines import vimgr as plain
from benchmarks.baselines.vimgr_band import count_passband_votes
from benchmarks.jobs import Job, MeasuredResult, UnavailableError
from gaittorch.evaluation.timed_job import TimedJob

BATCH_FLAGS = {
    "matlab": ["-batch"],
    "octave": ["--no-gui", "--norc", "--no-history", "--quiet", "--eval"],
}
VOTE_TOLERANCE = 2  # rounding decides near ties


class PaperJob(TimedJob):
    """The job and its baselines. Each version returns the votes per subject, then the view."""

    def __init__(self, device, **sizes):
        super().__init__(device, **sizes)
        self.title = f"The paper's job: {self.title}"

    def run_gaittorch(self):
        view, scores, model = self.run()
        # The baselines use the same subspaces, so that their votes can be compared.
        self.subspaces = model.get_buffer("gallery_.views.0.matcher.ensemble.members")
        return np.append((scores * (self.n_subspaces + 1)).ceil() - 1, view)

    def run_loop(self):
        distances = plain.compute_classifier_distances(
            plain.multiscale(self.gallery.numpy()),
            self.labels,
            [plain.multiscale(self.probe.numpy())],
            self.subspaces.cpu().numpy(),
        )
        return np.append(plain.count_votes(distances), self._detect_view())

    def run_passband_loop(self, dtype):
        images = self.gallery.numpy(), self.labels, self.probe.numpy()
        return np.append(
            count_passband_votes(*images, self.subspaces.cpu().numpy(), dtype), self._detect_view()
        )

    def run_script(self, program):
        """The script reports its own time, which excludes start-up and loading the data."""
        directory = inputs.make_temporary_directory()
        arrays = {name: getattr(self, name).numpy() for name in ("gallery", "probe", "references")}
        savemat(
            directory / "job.mat",
            {name: images.transpose(1, 2, 0) for name, images in arrays.items()}
            | {"labels": self.labels + 1.0, "members": self.subspaces.cpu().numpy() + 1.0}
            | {"angles": np.array(self.angles, dtype=float)},
        )
        _run_program(program, "paper_job(getenv('JOB_FOLDER'))", JOB_FOLDER=str(directory))
        result = loadmat(directory / "answer.mat", squeeze_me=True)
        shutil.rmtree(directory)
        return MeasuredResult(
            np.append(result["votes"], result["angle_found"]), float(result["seconds_taken"])
        )

    def _detect_view(self):
        return plain.detect_views(self.references.numpy(), self.angles, self.probe.numpy())


def make_numpy_job(device, **sizes):
    job = PaperJob(device, **sizes)
    return Job(job.title, job.run_gaittorch, job.run_loop, "NumPy/SciPy loop", VOTE_TOLERANCE)


def make_algebra_job(device, **sizes):
    """Separate the gains: of the algebra over the plain loop, of float32, and of batching."""
    job = PaperJob(device, **sizes)
    loops = {
        f"loop with our algebra, {dtype}": partial(job.run_passband_loop, dtype)
        for dtype in ("float64", "float32")
    }
    return Job(job.title, job.run_gaittorch, tolerance=VOTE_TOLERANCE, further=loops)


def make_matlab_job(device, **sizes):
    """The baseline's name includes its BLAS, since the reference BLAS is an unfair baseline."""
    program = next(filter(shutil.which, BATCH_FLAGS), None)
    if program is None:
        raise UnavailableError("neither matlab nor octave is on PATH")
    version = _run_program(program, "fprintf('%s on %s', version, version('-blas'))")
    job = PaperJob(device, **sizes)
    name = f"{program.capitalize()} {version}"
    return Job(job.title, job.run_gaittorch, partial(job.run_script, program), name, VOTE_TOLERANCE)


def _run_program(program, code, **variables):
    process = subprocess.run(
        [program, *BATCH_FLAGS[program], code],
        cwd=Path(plain.__file__).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"{program} failed: {process.stderr}")
    return " ".join(process.stdout.split())


JOBS = {"paper": make_numpy_job, "paper-algebra": make_algebra_job, "paper-matlab": make_matlab_job}
