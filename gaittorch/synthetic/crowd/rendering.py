"""Project posed bodies through a camera, rasterize them, and simulate segmentation errors.

A projected body is a union of convex hulls of pairs of ellipses. A convex shape covers one run of
each row, and finding the ends of those runs is far cheaper than testing every pixel.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.segments import arange_like
from gaittorch.synthetic.crowd.body import Body, Part, build_body
from gaittorch.synthetic.crowd.subjects import (
    Traits,
    perturb_gait,
    sample_accessories,
    sample_clothes,
    sample_hair,
    sample_identities,
)
from gaittorch.synthetic.sampling import ParameterSampler

FRAMES = 13  # per cycle; odd, so that the two steps show different poses
CLOTHES_CHANGE_PROBABILITY, HAIR_CHANGE_PROBABILITY = 0.2, 0.04  # per sequence
CENTERING_MARGIN = 0.1  # of the height, on each side of a mask before it is centered
DRIFT_SPEED = 0.012  # body heights per frame, relative to a panning camera
WINDOW_WIDTH = 1.2  # body heights, enough for the longest stride
NOISE_GRID_SIZE = (12, 10)  # rows and columns of the mask noise, over a whole frame
SPRITE_HEIGHT, SPRITE_WIDTH = 1.3, 0.9  # body heights
GROUND_MARGIN = 0.15  # body heights of a sprite below the ground, for the nearer foot
EMPTY_RUN_OFFSET = 1e4  # pixels by which the ends of an empty run are moved past each other
HULL_GROUP_COUNT = 4  # hulls of similar height are rasterized together


class Ellipses(NamedTuple):
    """Axis-aligned ellipses. `y` increases downwards."""

    x: Tensor
    y: Tensor
    half_width: Tensor
    half_height: Tensor


class Sprites(NamedTuple):
    alphas: Tensor  # (B, T, H, W): the fraction of each pixel that the body covers
    parts: Tensor  # (B, T, H, W) uint8: the visible `Part`, where that fraction is positive


def sample_subjects(
    subject_count: int, sequence_count: int, generator: torch.Generator, frame_count: int = FRAMES
) -> Traits:
    """Sample all parameters of `sequence_count` consecutive sequences per subject, on the CPU."""
    identities = sample_identities(ParameterSampler(subject_count, generator))
    traits = {name: x.repeat_interleave(sequence_count, 0) for name, x in identities.items()}
    rng = ParameterSampler(subject_count * sequence_count, generator)
    for sample, probability in (
        (sample_clothes, CLOTHES_CHANGE_PROBABILITY),
        (sample_hair, HAIR_CHANGE_PROBABILITY),
    ):
        is_changed = rng.sample_bernoulli(probability)
        for name, resampled in sample(traits, rng).items():
            traits[name] = torch.where(is_changed, resampled, traits[name])
    traits = perturb_gait(traits, rng)
    return (
        traits
        | sample_accessories(rng)
        | sample_cameras(rng)
        | sample_segmentation_errors(rng, frame_count)
    )


def sample_cameras(rng: ParameterSampler) -> Traits:
    """Sample camera parameters. The subject faces the camera at `view` 0, and right at pi / 2."""
    side_view = math.pi * (rng.sample_bernoulli(0.5) + 0.5) + 0.3 * rng.sample_normal()
    distance = rng.sample_log_uniform(2.5, 10)
    return {
        "view": torch.where(rng.sample_bernoulli(0.25), side_view, rng.sample_uniform(0, math.tau)),
        "pitch": torch.where(
            rng.sample_bernoulli(0.2), rng.sample_uniform(0.1, 0.6), rng.sample_uniform(0, 0.25)
        ),
        "roll": 0.015 * rng.sample_normal(),
        "aspect": (0.02 * rng.sample_normal()).exp(),
        "distance": distance,
        "path": distance * rng.sample_uniform(0.05, 0.65),
        "path_middle": distance * rng.sample_uniform(-0.1, 0.1),
        "phase": rng.sample_uniform(0, math.tau),
    }


def sample_segmentation_errors(rng: ParameterSampler, frame_count: int) -> Traits:
    """Sample the parameters of segmentation errors. Some have one value per frame."""

    def sample_per_frame(low: float, high: float) -> Tensor:
        return rng.sample_uniform(low, high, frame_count).transpose(1, 2)

    def sample_missing_length(
        steady_probability: float, steady_limit: float, probability: float, limit: float
    ) -> Tensor:
        """Return a constant length, plus an intermittent one that affects some of the frames."""
        steady = rng.sample_bernoulli(steady_probability) * rng.sample_uniform(0, steady_limit)
        is_affected = sample_per_frame(0, 1) < rng.sample_uniform(0, 1)
        return steady + rng.sample_bernoulli(probability) * is_affected * sample_per_frame(0, limit)

    has_shadow = rng.sample_bernoulli(0.35)
    static_noise = rng.sample_normal(1, NOISE_GRID_SIZE) * rng.sample_uniform(0, 1)
    outline = 0.005 + 0.0035 * rng.sample_normal()
    return {
        "outline": outline + 0.0015 * rng.sample_normal(1, (frame_count, 1)),
        "shadow": has_shadow * rng.sample_uniform(0.0, 0.16) * sample_per_frame(0.5, 1.2),
        "shadow_depth": rng.sample_uniform(0.006, 0.03),
        "shadow_reach": 0.08 * rng.sample_normal(),
        "shadow_drop": rng.sample_uniform(-0.02, 0.012),
        "missing_feet": sample_missing_length(0.2, 0.05, 0.15, 0.07),
        "missing_head": sample_missing_length(0.1, 0.02, 0.08, 0.12),
        "blur": rng.sample_log_uniform(0.008, 0.03),
        "mask_noise": rng.sample_log_uniform(0.02, 0.3)
        * (static_noise + rng.sample_normal(frame_count, NOISE_GRID_SIZE)),
        "center_error": rng.sample_log_uniform(0.002, 0.008)
        * rng.sample_normal(1, (frame_count, 1)),
    }


def render_aligned_cycles(traits: Traits, frame_count: int, size: tuple[int, int]) -> Tensor:
    """Render one gait cycle per sequence, as aligned masks `(B, frame_count, H, W)` in [0, 1].

    Args:
        traits: The output of `sample_subjects`, on any device.
    """
    (height, width), time = size, arange_like(frame_count, traits["phase"])[:, None] / frame_count
    (x, y, half_width, half_height), links = _project_foreground(traits, time, time - 0.5)
    top = (y - half_height).amin(1, keepdim=True) + traits["missing_head"][..., 0]
    bottom = (y + half_height).amax(1, keepdim=True) - traits["missing_feet"][..., 0]
    scale, padded_width = height / (bottom - top), width + 2 * round(CENTERING_MARGIN * height)
    ellipses = Ellipses(
        x * scale + padded_width / 2, (y - top) * scale, half_width * scale, half_height * scale
    )
    masks = rasterize_hulls(ellipses, links, height, padded_width)
    masks = _degrade_masks(masks, traits, arange_like(padded_width, masks), padded_width)
    return _center_masks(masks, width, traits["center_error"] * height)


def render_silhouettes(
    traits: Traits, frame_count: int, period: float, body_height: int, *, snap: bool = False
) -> Tensor:
    """Render unaligned bool masks `(B, frame_count, H, W)`, in which the subjects drift sideways.

    Args:
        traits: The output of `sample_subjects`. `missing_head` and `missing_feet` are ignored.
        period: The length of the gait cycle, in frames.
        body_height: The height of an average body, in pixels.
        snap: Round the drift to whole pixels, so that equal poses give equal contours.
    """
    time = arange_like(frame_count, traits["phase"])[:, None]
    (x, y, *radii), links = _project_foreground(traits, time / period, time / frame_count - 0.5)
    drift = DRIFT_SPEED * traits["view"][..., 0].sin() * (time[:, 0] - frame_count / 2)
    x = x + ((drift * body_height).round() / body_height if snap else drift)
    height = round(1.35 * body_height)
    width = round((0.9 + DRIFT_SPEED * frame_count) * body_height)
    # The width grows with the frame count, so only a window around the body is rasterized.
    window = min(width, round(WINDOW_WIDTH * body_height))
    left = (drift * body_height + (width - window) / 2).round().clamp(0, width - window)
    x, y = x * body_height + width / 2 - left, y * body_height + height / 2
    masks = rasterize_hulls(
        Ellipses(x, y, *(r * body_height for r in radii)), links, height, window
    )
    columns = left.mT[..., None] + arange_like(window, x)
    masks = _degrade_masks(masks, traits, columns, width) > 0.5
    frames = masks.new_zeros(*masks.shape[:3], width)
    return frames.scatter_(3, columns.long().expand_as(masks), masks)


def render_sprites(traits: Traits, pose_count: int, body_height: int) -> Sprites:
    """Render evenly spaced poses of a cycle in place, for an average body of `body_height` px."""
    cycles = arange_like(pose_count, traits["phase"])[:, None] / pose_count
    body = build_body(traits, traits["phase"] + math.tau * cycles)
    x, y, half_width, half_height = _project_body(body, traits, 0 * cycles)
    height, width = round(SPRITE_HEIGHT * body_height), round(SPRITE_WIDTH * body_height)
    y = y - 0.5 * traits["pitch"][..., 0].cos() - GROUND_MARGIN + height / body_height
    # `rasterize_hulls` antialiases only horizontally, so the rows are supersampled twofold.
    ellipses = Ellipses(
        x * body_height + width / 2,
        y * 2 * body_height,
        half_width * body_height,
        half_height * 2 * body_height,
    )
    alphas = x.new_zeros(len(x), pose_count, height, width)
    parts = torch.zeros_like(alphas, dtype=torch.uint8)
    for part in Part:
        links = body.links[:, [link_part is part for link_part in body.parts]]
        supersampled = rasterize_hulls(ellipses, links, 2 * height, width)
        alpha = supersampled[:, :, ::2].lerp(supersampled[:, :, 1::2], 0.5)
        parts.masked_fill_(alpha > alphas.clamp(0.01, 0.5), part)
        alphas = alphas.maximum(alpha)
    return Sprites(alphas, parts)


def _project_body(body: Body, cameras: Traits, path_position: Tensor) -> Ellipses:
    """Return `(B, K, T)` fields, in body heights from the image of the body's center.

    Args:
        path_position: `(T, 1)`: each frame's position along the path, from -0.5 to 0.5.
    """
    view, pitch, roll, distance, aspect = (
        cameras[name][..., 0] for name in ("view", "pitch", "roll", "distance", "aspect")
    )
    offset = (cameras["path_middle"] + cameras["path"] * path_position)[..., 0]

    def project_points(forward: Tensor, left: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        towards_camera = forward * view.cos() - left * view.sin()
        depth = distance - towards_camera * pitch.cos() - up * pitch.sin()
        down = towards_camera * pitch.sin() - up * pitch.cos()
        return (forward * view.sin() + left * view.cos()) / depth, down / depth, depth

    forward, left, up = body.centers.movedim(-1, 0).contiguous()
    x, y, depth = project_points(forward + offset, left, up - 0.5)
    x0, y0, depth0 = project_points(offset, 0 * offset, 0 * offset)
    x, y, scale = (x - x0) * depth0, (y - y0) * depth0, depth0 / depth
    # Off the optical axis, a body is seen from a different angle and is stretched.
    azimuth, stretch = view + x0.atan(), (1 + x0.square()).sqrt() * aspect
    forward_sq, left_sq, up_sq = body.radii.movedim(-1, 0).contiguous().square()
    side_weight, top_weight = azimuth.sin().square(), (pitch + y0.atan()).sin().square()
    corner_gain = cameras["boxiness"][..., 0] * (2 * azimuth).sin().square()
    corner_gain = 1 + corner_gain * (forward_sq != left_sq)
    half_width = left_sq.lerp(forward_sq, side_weight).sqrt() * corner_gain * stretch * scale
    half_height = up_sq.lerp(forward_sq.lerp(left_sq, side_weight), top_weight).sqrt() * scale
    return Ellipses(x * aspect + roll * y, y - roll * x, half_width, half_height)


def _project_foreground(
    traits: Traits, cycles: Tensor, path_position: Tensor
) -> tuple[Ellipses, Tensor]:
    """Return the dilated body and its shadow after `(T, 1)` gait cycles, and their links."""
    body = build_body(traits, traits["phase"] + math.tau * cycles)
    ellipses = _project_body(body, traits, path_position)
    (x, y, *radii), links = _add_shadow(ellipses, body.links, traits)
    dilation = traits["outline"][..., 0] * (radii[0] > 0)
    return Ellipses(x, y, *((radius + dilation).clamp_min(0) for radius in radii)), links


def _add_shadow(body: Ellipses, links: Tensor, traits: Traits) -> tuple[Ellipses, Tensor]:
    """Append a flat hull at the feet, for a shadow that was segmented as foreground."""
    size, depth, end_x, y_offset = (
        traits[f"shadow{suffix}"][..., 0] for suffix in ("", "_depth", "_reach", "_drop")
    )
    size = size.expand_as(body.x[:, :1])
    has_shadow = size > 0
    y = (body.y + body.half_height).amax(1, keepdim=True) + has_shadow * (y_offset + 0.02) - 0.02
    start = Ellipses(0 * size, y, size, has_shadow * depth)
    end = Ellipses(has_shadow * end_x, y, size / 2, has_shadow * depth / 2)
    ellipses = Ellipses(*(torch.cat(x, dim=1) for x in zip(body, start, end, strict=True)))
    count = body.x.shape[1]
    return ellipses, torch.cat([links, links.new_tensor([[count], [count + 1]])], dim=1)


def rasterize_hulls(ellipses: Ellipses, links: Tensor, height: int, width: int) -> Tensor:
    """Return the union of the convex hulls of linked ellipses, `(B, T, height, width)` in [0, 1].

    Args:
        ellipses: `(B, K, T)` fields, in pixels from the top left corner.
        links: `(2, pairs)` indices into `K`.
    """
    batch_size = len(ellipses.x)
    ellipses = Ellipses(*(field.transpose(0, 1).flatten(1) for field in ellipses))
    y, half_height = ellipses.y, ellipses.half_height
    tops = (y - half_height)[links].amin(0).sub_(0.5).ceil_().clamp_(0, height)
    row_counts = ((y + half_height)[links].amax(0).clamp_max_(height) - tops).amax(1).ceil_()
    # A difference array: each run adds 1 at its left end and subtracts 1 at its right end.
    deltas = y.new_zeros(y.shape[1], height + 1, width + 2)
    frame_offsets = torch.arange(len(deltas), device=y.device) * deltas[0].numel()
    for group in row_counts.argsort().chunk(HULL_GROUP_COUNT):
        rows = tops[group] + arange_like(max(1, int(row_counts[group].max())), y)[:, None, None]
        first, second = (Ellipses(*(x[index] for x in ellipses)) for index in links[:, group])
        left, right = _find_run_ends(first, second, rows + 0.5)
        row_offsets = rows.clamp_max_(height).mul_(width + 2).long().add_(frame_offsets)
        left = left.clamp_(0, width)
        for end, sign in ((left, 1), (right.clamp_max_(width).maximum(left), -1)):
            indices, fractions = (row_offsets + end.long()).view(-1), end.frac().view(-1).mul_(sign)
            deltas.view(-1).scatter_add_(0, indices, sign - fractions)
            deltas.view(-1)[1:].scatter_add_(0, indices, fractions)
    return deltas.cumsum_(2)[:, :height, :width].clamp(0, 1).unflatten(0, (batch_size, -1))


def _find_run_ends(first: Ellipses, second: Ellipses, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left and right x of each pair's hull at `y`, from both ellipses and tangents."""
    lefts, rights = [], []
    for ellipse in (first, second):
        chord_sq = (y - ellipse.y).div_(ellipse.half_height + 1e-6).square_().neg_().add_(1)
        half_chord = chord_sq.clamp_min(1e-12).sqrt_().mul_(ellipse.half_width)
        half_chord.add_(chord_sq.clamp_(-1, 0), alpha=EMPTY_RUN_OFFSET)
        lefts.append(ellipse.x - half_chord)
        rights.append(half_chord.add_(ellipse.x))
    normal = second.y - first.y, first.x - second.x
    (dx0, dy0), (dx1, dy1) = (_find_support_point(ellipse, *normal) for ellipse in (first, second))
    for sign in (-1, 1):
        x0, y0 = first.x + sign * dx0, first.y + sign * dy0
        x1, y1 = second.x + sign * dx1, second.y + sign * dy1
        t = (y - y0).mul_((y1 - y0).reciprocal_().clamp_(-EMPTY_RUN_OFFSET, EMPTY_RUN_OFFSET))
        clamped_t = t.clamp(0, 1)
        x, overshoot = torch.addcmul(x0, clamped_t, x1 - x0), t.sub_(clamped_t).abs_()
        lefts.append(x.add(overshoot, alpha=EMPTY_RUN_OFFSET))
        rights.append(x.sub_(overshoot, alpha=EMPTY_RUN_OFFSET))
    return reduce(torch.minimum, lefts), reduce(torch.maximum, rights)


def _find_support_point(ellipse: Ellipses, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offset from the center to the extreme point in the direction `(x, y)`."""
    scaled_x, scaled_y = ellipse.half_width * x, ellipse.half_height * y
    norm = (scaled_x.square() + scaled_y.square() + 1e-12).sqrt_()
    return ellipse.half_width * scaled_x / norm, ellipse.half_height * scaled_y / norm


def _degrade_masks(masks: Tensor, traits: Traits, columns: Tensor, frame_width: int) -> Tensor:
    """Blur away thin structures, and apply smooth noise that moves the contour and makes holes.

    Args:
        columns: The x coordinates of the masks' columns, in a frame of `frame_width` pixels.
    """
    height, width = masks.shape[2:]
    radius = (traits["blur"] * height + 0.5)[:, 0]
    blurred = masks
    for length in (width, height):
        weights = _make_triangle_weights(length, arange_like(length, masks), radius)
        blurred = (blurred.flatten(1, 2) @ weights).unflatten(1, blurred.shape[1:3]).mT
    grid_height, grid_width = NOISE_GRID_SIZE
    grid_y = arange_like(height, masks) * ((grid_height - 1) / height)
    y_weights = _make_triangle_weights(grid_height, grid_y, 1.0)
    x_weights = _make_triangle_weights(grid_width, columns * ((grid_width - 1) / frame_width), 1.0)
    noise = y_weights.mT @ (traits["mask_noise"] @ x_weights)
    return noise.add_(1).mul_(blurred).sub_(0.5).mul_(radius[:, None]).add_(0.5).clamp_(0, 1)


def _center_masks(masks: Tensor, width: int, error: Tensor) -> Tensor:
    """Crop `width` columns around each mask's median column plus `error`, at subpixel precision."""
    mass = masks.sum(2, keepdim=True)
    left_fraction = (mass.sum(3, keepdim=True) / 2 - mass.cumsum(3)) / mass.clamp_min(1e-6) + 1
    center = left_fraction.clamp(0, 1).sum(3, keepdim=True) + error.transpose(1, 2)
    left = (center - width / 2).clamp(0, masks.shape[3] - width - 1).flatten()
    windows = masks.flatten(0, 1).unfold(2, width + 1, 1)
    crops = windows[torch.arange(len(left), device=left.device), :, left.long()]
    crops = crops[..., :-1].lerp(crops[..., 1:], left.frac()[:, None, None])
    return crops.unflatten(0, masks.shape[:2])


def _make_triangle_weights(length: int, centers: Tensor, radius: Tensor | float) -> Tensor:
    """Return `(..., length, centers)` triangular kernels, normalized if `radius` is a tensor."""
    distances = (arange_like(length, centers)[:, None] - centers).abs_()
    weights = distances.div(-radius).add_(1).clamp_min_(0)
    return weights if isinstance(radius, float) else weights / weights.sum(-2, keepdim=True)
