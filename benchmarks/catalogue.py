"""The registry of benchmark jobs, by group."""

from fnmatch import fnmatchcase

from benchmarks import commands, layers, methods, paper, scaling, stages, sweeps, video

GROUPS = {
    "headline": paper.JOBS,
    "stages": stages.JOBS,
    "methods": methods.JOBS,
    "commands": commands.JOBS,
    "scaling": scaling.JOBS,
    "sweeps": sweeps.JOBS,
    "layers": layers.JOBS,
    "video": video.JOBS,
}
JOBS = {name: job for group in GROUPS.values() for name, job in group.items()}


def select_jobs(patterns):
    """Expand group names, job names and globs to distinct job names, in order."""
    names = []
    for pattern in patterns:
        matches = list(GROUPS.get(pattern, ())) or [
            name for name in JOBS if fnmatchcase(name, pattern)
        ]
        if not matches:
            raise ValueError(f"no job or group matches '{pattern}'; see --help")
        names += matches
    return list(dict.fromkeys(names))
