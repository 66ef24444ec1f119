"""Estimate camera motion and exposure changes between a reference image and frames."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.ops.backends import disable_tf32
from gaittorch.ops.filters import make_blur_matrix
from gaittorch.video.network import to_grayscale

MAX_ITERATIONS = 3
MIN_DISPLACEMENT = 0.15  # pixels; smaller motion is not warped
# In pixels. The band between the two holds the scene's texture, without noise or illumination.
FINE_SIGMA, COARSE_SIGMA = 0.8, 3.0
MIN_EXPLAINED_FRACTION = 0.05  # of the error; motion that explains less is the subject's
OUTLIER_SCALE = 4.0  # median errors; a pixel beyond it probably belongs to a subject
MIN_ERROR = 1 / 255
MOTION_RIDGE = (0.15 / 255) ** 2  # anchors a textureless image, as a faint uniform texture would
GAIN_RIDGE = 0.1**2  # below this variance of the scene, exposure is modeled as a gain alone

# Detection of camera motion. Lengths are in thumbnail pixels.
TILE_SIZE = 8
TEXTURE_SIGMA = 1.5  # finer texture, such as grass, decorrelates under the smallest drift
MIN_TEXTURE_ENERGY = (0.25 / 255) ** 2
MIN_CHANGED_ENERGY = 1 / 3  # of a tile's texture energy
MIN_CHANGED_FRACTION = 0.75  # of the textured tiles, and of the tile columns
MIN_COLUMN_FRACTION = 0.15  # of a column's tiles; the edge of a long shadow changes fewer


class Registration(NamedTuple):
    """The model `frame = warp(reference, motion) * gain + offset`, for each of n frames.

    `motion` stays on the CPU, which checks it before every warp.
    """

    motion: Tensor  # (n, 3, 3), acting on (x, y, 1) with both coordinates in [-1, 1]
    gain: Tensor  # (n, 3, 1, 1)
    offset: Tensor  # (n, 3, 1, 1)

    @property
    def max_displacement(self) -> Tensor:
        """The largest motion of any point in x or y, in halves of the image's side."""
        return (self.motion - torch.eye(3, device="cpu"))[:, :2].abs().sum(2).amax()

    def invert(self) -> Registration:
        return Registration(torch.linalg.inv(self.motion), 1 / self.gain, -self.offset / self.gain)

    def crop(self, transform: Tensor) -> Registration:
        """Convert to a crop's coordinates, given the `(3, 3)` transform from crop to image."""
        return self._replace(motion=transform.inverse() @ self.motion @ transform)

    def apply(self, images: Tensor) -> Tensor:
        """Apply the motion and the exposure to `(n or 1, 3, H, W)` floats."""
        return (self.warp(images) * self.gain).add_(self.offset)

    def warp(self, images: Tensor) -> Tensor:
        if self.max_displacement * max(images.shape[2:]) / 2 < MIN_DISPLACEMENT:
            return images
        images = images.expand(len(self.motion), -1, -1, -1)
        inverse_motion = self.motion.inverse()[:, :2].to(images.device)
        grid = F.affine_grid(inverse_motion, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def register_frames(reference: Tensor, frames: Tensor) -> Registration:
    """Fit a similarity transform and an exposure from `(1, 3, h, w)` to each of `(n, 3, h, w)`."""
    geometry = _estimate_motion(_extract_texture(reference), _extract_texture(frames))
    return Registration(geometry.motion, *_estimate_exposure(geometry.warp(reference), frames))


def detect_camera_motion(thumbnails: Tensor, residuals: Tensor) -> bool:
    """Return whether most texture, across the whole width, shifts during `(T, 3, h, w)` frames.

    `residuals` are their differences from the registered background. Motion that is absent from
    them was compensated, and does not count.
    """
    last = thumbnails[-1]
    gray = to_grayscale(torch.stack([last, last - thumbnails[0], residuals[-1]]))
    band = apply_gaussian_blur(gray, TEXTURE_SIGMA) - apply_gaussian_blur(gray, COARSE_SIGMA)
    # The x and y gradients are tested separately, since a pan does not move the horizon.
    gradients = torch.cat([band.diff(dim=3)[:, :, 1:], band.diff(dim=2)[..., 1:]], dim=1)
    energy, shift_energy, residual_energy = F.avg_pool2d(gradients.square_(), TILE_SIZE)
    is_textured = energy > MIN_TEXTURE_ENERGY
    is_changed = is_textured & (shift_energy.minimum(residual_energy) > MIN_CHANGED_ENERGY * energy)
    is_majority = is_changed.sum((1, 2)) > MIN_CHANGED_FRACTION * is_textured.sum((1, 2))
    changed_columns = is_changed.float().mean(1) > MIN_COLUMN_FRACTION
    return bool((is_majority & (changed_columns.float().mean(1) > MIN_CHANGED_FRACTION)).any())


def estimate_median(images: Tensor) -> Tensor:
    """Estimate the spatial median `(n, C, 1, 1)` of `(n, C, h, w)` from a grid of its pixels."""
    sample = images[..., 3::7, 3::7].flatten(2)
    return sample.kthvalue((sample.shape[2] + 1) // 2, dim=2).values[..., None, None]


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur `(..., h, w)` with a kernel that is renormalized at the borders."""
    y_blur, x_blur = (_make_blur_matrix(side, sigma, images.device) for side in images.shape[-2:])
    with disable_tf32(images.device):
        return y_blur @ (images @ x_blur.T)


@lru_cache(maxsize=16)
def _make_blur_matrix(length: int, sigma: float, device: torch.device) -> Tensor:
    matrix = make_blur_matrix(length, sigma, device)
    return (matrix / matrix.sum(1, keepdim=True)).float().round(decimals=7)  # no denormal products


def _extract_texture(images: Tensor) -> Tensor:
    gray = to_grayscale(images)
    return apply_gaussian_blur(gray, FINE_SIGMA) - apply_gaussian_blur(gray, COARSE_SIGMA)


def _estimate_motion(reference: Tensor, frames: Tensor) -> Registration:
    """Run robustly weighted Gauss-Newton. A static camera takes one iteration and no warp."""
    count, _, height, width = frames.shape
    identity = torch.eye(3, device="cpu").expand(count, 3, 3)
    gain, offset = frames.new_ones(count, 1, 1, 1), frames.new_zeros(count, 1, 1, 1)
    registration = Registration(identity, gain, offset)
    jacobian, gradient_norm = _compute_jacobian(reference)
    ridge = MOTION_RIDGE * height * width * torch.eye(4, device="cpu")
    parameters = identity.new_zeros(count, 4, 1)
    for iteration in range(MAX_ITERATIONS):
        error = (registration.invert().warp(frames) if iteration else frames) - reference
        # An edge that is displaced by two pixels is evidence of motion, not an outlier.
        weights = _compute_robust_weights(error, 2 * gradient_norm).flatten(2)
        terms = torch.cat([jacobian.expand(count, -1, -1), error.flatten(2)], dim=1)
        gram = ((terms * weights) @ terms.mT).cpu()
        right_side = gram[:, :4, 4:] - ridge @ parameters
        step = torch.linalg.solve(gram[:, :4, :4] + ridge, right_side)
        if iteration == 0:
            has_moved = step.mT @ right_side > MIN_EXPLAINED_FRACTION * gram[:, 4:, 4:]
        parameters += step.mul_(has_moved)
        motion = identity + _to_motion_delta(parameters[..., 0], height, width)
        registration = Registration(motion, gain, offset)
        if step.abs().amax() < MIN_DISPLACEMENT:
            break
    return registration


def _compute_robust_weights(error: Tensor, tolerance: Tensor | float = 0.0) -> Tensor:
    """Return Geman-McClure weights, on a scale set by the median absolute error."""
    scale = OUTLIER_SCALE * estimate_median(error.abs()) + MIN_ERROR + tolerance
    return (error / scale).square_().add_(1).reciprocal_().square_()


def _compute_jacobian(gray: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(4, h * w)` derivatives by x, y, zoom and rotation, and the gradient's norm."""
    from kornia.filters import spatial_gradient

    height, width = gray.shape[2:]
    dx, dy = spatial_gradient(gray)[0, 0]
    x = torch.linspace(-1, 1, width, device=gray.device)
    y = torch.linspace(-1, 1, height, device=gray.device)[:, None] * (height / width)
    jacobian = torch.stack([dx, dy, dx * x + dy * y, dy * x - dx * y])
    # The outermost pixels are often a black border, which does not follow the camera's motion.
    return -F.pad(jacobian[:, 2:-2, 2:-2], (2, 2, 2, 2)).flatten(1), torch.hypot(dx, dy)


def _to_motion_delta(parameters: Tensor, height: int, width: int) -> Tensor:
    """Convert `(n, 4)` parameters in pixels, ordered as the Jacobian, to `(n, 3, 3)` increments."""
    x, y, zoom, angle = (2 * parameters / width).unbind(1)
    aspect = width / height
    entries = torch.stack([zoom, -angle / aspect, x, angle * aspect, zoom, y * aspect], dim=1)
    return F.pad(entries.view(-1, 2, 3), (0, 0, 0, 1))


def _estimate_exposure(reference: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's gain and offset, by weighted ridge regression."""
    source, target = (images[..., ::2, ::2].contiguous() for images in (reference, frames))
    source_gray, target_gray = to_grayscale(source) + MIN_ERROR, to_grayscale(target) + MIN_ERROR
    error = target_gray - source_gray * estimate_median(target_gray / source_gray)
    weights = _compute_robust_weights(error)
    weights /= weights.sum((2, 3), keepdim=True)

    def average(values: Tensor) -> Tensor:
        return (weights * values).sum((2, 3), keepdim=True)

    source_mean, target_mean = average(source), average(target)
    centered, ratio = source - source_mean, (target_mean + MIN_ERROR) / (source_mean + MIN_ERROR)
    covariance, variance = average(centered * target), average(centered.square())
    gain = ((covariance + GAIN_RIDGE * ratio) / (variance + GAIN_RIDGE)).clamp(0.1, 10)
    return gain, target_mean - gain * source_mean
