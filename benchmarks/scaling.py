"""Jobs with ten times the probes, frames or subspaces, with the unscaled job as the baseline."""

from dataclasses import replace
from functools import partial

from benchmarks.methods import GEI_METHODS, make_gei_job, make_sequence_job
from gaittorch.models.registry import METHODS


def make_scaled_job(device, make_job, parameter, **sizes):
    large = make_job(device, **sizes | {parameter: 10 * sizes[parameter]})
    small = make_job(device, **sizes)
    name = f"{parameter}={sizes[parameter]:,}"
    return replace(large, baseline=small.ours, baseline_name=name, tolerance=None)


_make_gei_job = partial(
    make_scaled_job, make_job=make_gei_job, people=124, probes=248, size=(128, 88)
)
_make_sequence_job = partial(
    make_scaled_job, make_job=make_sequence_job, parameter="frames", people=8, frames=64
)
JOBS = {
    **{
        f"10x-probes-{name}": partial(_make_gei_job, method=name, parameter="probes")
        for name in GEI_METHODS
    },
    **{f"10x-frames-{name}": partial(_make_sequence_job, method=name) for name in METHODS},
    "10x-members": partial(_make_gei_job, method="vimgr", parameter="n_subspaces", n_subspaces=300),
}
