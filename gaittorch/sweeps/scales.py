"""Scale selection (section 3.3): the focus value, the entropy curves, and three scales from them.

The paper reads its ranges off figures 6-9 by eye. The fractions below make that a rule.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaittorch.errors import GaitError
from gaittorch.features.extraction import Samples
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.vimgr.model import VIMGR
from gaittorch.models.vimgr.multiscale import compute_pixel_sigmas
from gaittorch.ops.backends import Device
from gaittorch.ops.filters import compute_wavelet_details, make_blur_matrix
from gaittorch.ops.linalg import use_full_precision
from gaittorch.ops.segments import Groups, make_chunks
from gaittorch.views import entropy_image

WAVELET = "db6"
SIGMAS = tuple(range(1, 31))  # figure 6, in pixels at a height of 240
R1_MIN_FRACTION = 0.8  # of the peak between-subject difference
R2_START_FRACTION = 0.9  # of the focus value's total decrease
R3_END_FRACTION = 0.99  # likewise


class SampleCurve(NamedTuple):
    """A sample's metadata, and its normalized entropy `(S,)` at each sigma."""

    label: Any
    view: Any
    condition: Any
    entropy: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class ScaleProposal:
    """Three scales and the curves that determine them, on the CPU with one value per sigma.

    Attributes:
        scales: The middle of each range, for `VIMGR(scales=...)`.
        ranges: The first and last sigma of R1, R2 and R3.
        focus: The mean normalized focus value (figure 6).
        between: The RMS difference in entropy between two subjects in one view (figure 7).
        within: The same within a subject (figures 8 and 9); None if each has one sample.
        samples: Each sample's entropy.
    """

    scales: tuple[float, ...]
    ranges: tuple[tuple[int, int], ...]
    sigmas: tuple[int, ...]
    focus: Tensor
    between: Tensor
    within: Tensor | None
    samples: list[SampleCurve]

    def __repr__(self) -> str:
        return f"ScaleProposal(scales={self.scales}, ranges={self.ranges})"

    def to_dict(self) -> dict[str, Any]:
        """Return all fields but `samples` as JSON-serializable values."""
        return {
            "scales": self.scales,
            "ranges": self.ranges,
            "sigmas": self.sigmas,
            "focus": self.focus.tolist(),
            "between": self.between.tolist(),
            "within": None if self.within is None else self.within.tolist(),
        }


def compute_focus_value(images: Tensor) -> Tensor:
    """Equation 19 without its constant factor: the sharpness `(...)` of float `(..., H, W)`."""
    magnitudes = compute_wavelet_details(images, WAVELET).abs_().flatten(-2)
    magnitudes -= magnitudes.mean(-1, keepdim=True)  # torch.var is far slower
    return torch.linalg.vector_norm(magnitudes, dim=(-2, -1)) / (magnitudes.shape[-1] - 1) ** 0.5


def propose_scales(
    gallery: Samples,
    labels: Iterable[Hashable],
    *,
    views: Iterable[Hashable] | None = None,
    conditions: Iterable[Hashable] | None = None,
    align: bool = True,
    size: tuple[int, int] | None = None,
    device: Device = None,
) -> ScaleProposal:
    """Propose three scales for VI-MGR from a gallery, as section 3.3 does from CASIA-B.

    R1 is where subjects differ most in entropy. R2 starts where the focus value stops decreasing
    rapidly, and R3 ends where it levels off. They meet where the within-subject difference has
    completed half of its decrease over both ranges, or in the middle if there is none.

    Args:
        gallery, labels, views: As for `Recognizer.fit`. Samples are compared within a view.
        conditions: Each sample's condition, such as "bag". `plot_scales` selects pairs by them.
        align, size, device: See `Recognizer`.

    Returns:
        The scales, in pixels at a height of 240, with their ranges and curves.

    Raises:
        GaitError: If the input is invalid, or no view has two subjects.

    Examples:
        >>> from gaittorch.synthetic.dataset import make_noisy_geis
        >>> geis = make_noisy_geis(3, 2, (64, 44)).flatten(0, 1)
        >>> fine, middle, coarse = propose_scales(geis, list("aabbcc")).scales
        >>> fine < middle < coarse
        True
    """
    model = VIMGR(align=align, size=size, device=device)
    with use_full_precision(model.device):
        store = LabeledTemplates.from_samples(model.extractor, gallery, labels, views, "gallery")
        batch = store.templates
        conditions = [None] * batch.count if conditions is None else list(conditions)
        if len(conditions) != batch.count:
            raise GaitError(f"conditions has length {len(conditions)}, expected {batch.count}")
        focus, entropy = _compute_curves(batch.sample_means(batch.geis))
    (subject_names, subject_codes), (view_names, view_codes) = store.subjects, store.views

    pair_count, total_sums = _sum_pair_differences(entropy, view_codes)
    genuine_groups = view_codes * len(subject_names) + subject_codes
    genuine_count, genuine_sums = _sum_pair_differences(entropy, genuine_groups)
    if pair_count == genuine_count:
        raise GaitError("every view of gallery has 1 subject, expected a view with at least 2")
    between = ((total_sums - genuine_sums) / (pair_count - genuine_count)).clamp_min(0).sqrt()
    within = (genuine_sums / genuine_count).sqrt() if genuine_count else None
    ranges = select_ranges(focus.mean(0), between, within)
    return ScaleProposal(
        scales=tuple(float((first + last) // 2) for first, last in ranges),
        ranges=ranges,
        sigmas=SIGMAS,
        focus=focus.mean(0),
        between=between,
        within=within,
        samples=[
            SampleCurve(subject_names[subject], view_names[view], condition, curve)
            for subject, view, condition, curve in zip(
                subject_codes.tolist(), view_codes.tolist(), conditions, entropy, strict=True
            )
        ],
    )


def _compute_curves(geis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the focus value and the entropy `(n, S)` of blurred GEIs, each with a maximum of 1."""
    count, height, width = geis.shape
    curves = geis.new_empty((2, count, len(SIGMAS)))
    for index, sigma in enumerate(compute_pixel_sigmas(SIGMAS, height)):
        y_blur, x_blur = (make_blur_matrix(n, sigma, geis.device).to(geis) for n in (height, width))
        for chunk in make_chunks(count, 32 * height * width, geis.device):
            blurred = y_blur @ (geis[chunk] @ x_blur)
            curves[0, chunk, index] = compute_focus_value(blurred)
            curves[1, chunk, index] = entropy_image(blurred).mean((1, 2))
    focus, entropy = (curves / curves.amax(2, keepdim=True)).cpu().double()
    return focus, entropy


def _sum_pair_differences(values: Tensor, group_ids: Tensor) -> tuple[int, Tensor]:
    """Return the number of row pairs within groups, and the sum of their squared differences."""
    unique_ids, group_indices = group_ids.unique(return_inverse=True)
    groups = Groups(group_indices, len(unique_ids))
    deviations = values - groups.mean(values)[group_indices]
    pair_count = int((groups.sizes * (groups.sizes - 1)).sum()) // 2
    return pair_count, groups.sizes[group_indices].to(values) @ deviations.square()


def select_ranges(
    focus: Tensor, between: Tensor, within: Tensor | None
) -> tuple[tuple[int, int], ...]:
    """Return the first and last sigma of R1, R2 and R3, which ascend and never overlap."""
    start = min(max(1, _find_decrease(focus, R2_START_FRACTION)), len(SIGMAS) - 2)
    end = max(start + 1, _find_decrease(focus, R3_END_FRACTION))
    fine = (between[:start] >= R1_MIN_FRACTION * between[:start].max()).nonzero()[:, 0].tolist()
    if within is None:
        middle_length = (end - start + 1) // 2
    else:
        middle_length = _find_decrease(within[start : end + 1], 0.5)
    coarse_start = start + max(1, middle_length)
    bounds = (fine[0], fine[-1]), (start, coarse_start - 1), (coarse_start, end)
    return tuple((SIGMAS[first], SIGMAS[last]) for first, last in bounds)


def _find_decrease(curve: Tensor, fraction: float) -> int:
    """Return the first index at which `curve` has completed `fraction` of its total decrease."""
    return int((curve <= torch.lerp(curve[0], curve.min(), fraction)).nonzero()[0])
