"""Render the segmenter's training data: an RGB crop, an imperfect background and the true mask.

The shipped weights are reproduced from a seed, so the order of the random draws must not change.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaittorch.synthetic.crowd.body import Part
from gaittorch.synthetic.crowd.rendering import (
    GROUND_MARGIN,
    SPRITE_HEIGHT,
    SPRITE_WIDTH,
    Sprites,
    render_sprites,
    sample_subjects,
)
from gaittorch.synthetic.sampling import ParameterSampler
from gaittorch.synthetic.video import sample_backgrounds, sample_colors, sample_textures
from gaittorch.video.network import CROP_HEIGHT, to_grayscale

CROP_SIZE = (CROP_HEIGHT, 80)
BACKGROUND_SIZE = (192, 160)
BODY_HEIGHT = 100  # pixels, in a sprite
POSES_PER_SUBJECT = 4
RENDER_BATCH_SIZE = 16  # subjects or backgrounds
SHADING_RADIUS = 0.03  # body heights from the contour within which the surface curves away
CAMOUFLAGE_PROBABILITY = 0.25  # that a garment has nearly the background's color
GRAYSCALE_PROBABILITY = 0.5
DCT_BLOCK_SIZE = 8  # pixels


class SceneBatch(NamedTuple):
    frames: Tensor  # (n, 3, H, W)
    backgrounds: Tensor  # (n, 3, H, W)
    masks: Tensor  # (n, 1, H, W): the fraction of each pixel that subjects cover


class _Placement(NamedTuple):
    """`(n,)` sprite indices, and their foot positions and sizes, `(n, 1, 1, 1)` in pixels."""

    sprite_index: Tensor
    x: Tensor
    y: Tensor
    height: Tensor
    width: Tensor  # negative for a horizontal flip

    def select_rows(self, rows: slice) -> _Placement:
        return _Placement(*(field[rows] for field in self))


class SceneGenerator:
    """Pre-renders sprites and backgrounds, and composites random scenes from them."""

    def __init__(
        self, generator: torch.Generator, subject_count: int, background_count: int
    ) -> None:
        sprites = [_render_sprites(rng) for rng in _make_batch_samplers(subject_count, generator)]
        self.alphas, self.parts = (
            torch.cat(field).flatten(0, 1)[:, None] for field in zip(*sprites, strict=True)
        )
        samplers = _make_batch_samplers(background_count, generator)
        self.backgrounds = torch.cat([sample_backgrounds(rng, BACKGROUND_SIZE) for rng in samplers])
        self.textures = torch.cat([sample_textures(rng, CROP_SIZE) for rng in samplers])
        self.y, self.x = torch.arange(CROP_SIZE[0])[:, None] + 0.5, torch.arange(CROP_SIZE[1]) + 0.5

    def sample_batch(self, count: int, generator: torch.Generator) -> SceneBatch:
        rng = ParameterSampler(count, generator)
        frames, backgrounds = self._crop_backgrounds(rng)
        placement = self._sample_placement(rng)
        frames *= self._sample_illumination(rng, placement)
        masks, colors = self._render_subjects(rng, placement, backgrounds)

        # Each of three special cases applies to an eighth of the batch. First, a floor reflection.
        subset_size = max(1, count // 8)
        subset_rng, rows = ParameterSampler(subset_size, generator), slice(subset_size)
        reflected = placement._replace(height=-placement.height).select_rows(rows)
        reflection = self._warp_alpha(reflected) * subset_rng.sample_uniform(0.05, 0.45)
        frames[rows].lerp_(
            _apply_gaussian_blur(colors[rows], subset_rng.sample_uniform(6, 12)),
            _apply_gaussian_blur(reflection, subset_rng.sample_log_uniform(0.7, 3)),
        )

        # A second subject behind the first.
        rows = slice(-subset_size, None)
        second_masks, second_colors = self._render_subjects(
            subset_rng, self._sample_placement(subset_rng), backgrounds[rows]
        )
        frames[rows].lerp_(second_colors, second_masks)
        frames.lerp_(colors, masks)
        masks[rows] = masks[rows].maximum(second_masks)

        # A ghost: a subject who stood still is wholly or partly in the background estimate.
        rows = slice(subset_size, 2 * subset_size)
        ghost, zoom = placement.select_rows(rows), subset_rng.sample_uniform(0.6, 1.2)
        ghost = ghost._replace(
            x=ghost.x + subset_rng.sample_normal() * subset_rng.sample_log_uniform(3, 40),
            y=ghost.y - ghost.height * (1 - zoom) * subset_rng.sample_uniform(0, 0.8),
            height=ghost.height * zoom,
            width=ghost.width * zoom,
        )
        ghost_alpha, ghost_colors = self._render_subjects(subset_rng, ghost, backgrounds[rows])
        opacity = 2 * subset_rng.sample_smooth_noise(
            CROP_SIZE, (24, 12)
        ) + subset_rng.sample_uniform(0, 4)
        ghost_colors = colors[rows].lerp(ghost_colors, subset_rng.sample_bernoulli(0.5).float())
        backgrounds[rows].lerp_(ghost_colors, ghost_alpha * opacity.clamp(0, 1))
        return SceneBatch(*_simulate_camera(rng, frames, backgrounds), masks)

    def _crop_backgrounds(self, rng: ParameterSampler) -> tuple[Tensor, Tensor]:
        """Return a background crop, and a copy displaced by camera drift and local motion."""
        images = self.backgrounds[rng.sample_indices(len(self.backgrounds))]
        zoom = rng.sample_uniform(0.5, 1.2)
        x = (self.x - CROP_SIZE[1] / 2) * zoom * rng.sample_sign() + rng.sample_uniform(-30, 30)
        y = (self.y - CROP_SIZE[0] / 2) * zoom + rng.sample_uniform(-18, 18)
        grid = torch.cat(torch.broadcast_tensors(x, y), dim=1)
        drift = rng.sample_normal(2) * rng.sample_log_uniform(0.05, 1.5)
        local_motion = rng.sample_smooth_noise(CROP_SIZE, (16, 16), 2) * rng.sample_log_uniform(
            0.3, 3
        )
        drift = drift + local_motion * rng.sample_bernoulli(0.15)
        half_size = torch.tensor(BACKGROUND_SIZE[::-1]).view(2, 1, 1) / 2
        gain = rng.sample_log_uniform(0.6, 1.3) * (0.08 * rng.sample_normal(3)).exp()
        crops, displaced = (_warp_images(images, xy / half_size) for xy in (grid, grid + drift))
        return crops * gain, displaced * gain

    def _sample_placement(self, rng: ParameterSampler) -> _Placement:
        """Place a fifth of the subjects outside the crop, so that at most their shadows show."""
        height = torch.where(
            rng.sample_bernoulli(0.8), rng.sample_uniform(70, 122), rng.sample_uniform(32, 150)
        )
        x_offset = torch.where(
            rng.sample_bernoulli(0.7), rng.sample_uniform(0, 0.35), rng.sample_uniform(0.35, 1.1)
        )
        sprite_index = rng.sample_indices(len(self.alphas))
        x = CROP_SIZE[1] * (0.5 + x_offset * rng.sample_sign())
        y = height + (CROP_SIZE[0] - height) * rng.sample_uniform(0.1, 0.9)
        y = y + 3 * rng.sample_normal()
        width = height * rng.sample_uniform(0.85, 1.15) * rng.sample_sign()
        return _Placement(sprite_index, x, y, height, width)

    def _make_sprite_grid(self, placement: _Placement, shear: Tensor | float = 0.0) -> Tensor:
        """Return each crop pixel's coordinates in its sprite, `(n, 2, H, W)` in [-1, 1]."""
        up = (placement.y - self.y) / placement.height
        x = 2 * ((self.x - placement.x - shear * up) / placement.width) / SPRITE_WIDTH
        y = 1 - 2 * (up + GROUND_MARGIN) / SPRITE_HEIGHT
        return torch.cat([x, y.expand_as(x)], 1)

    def _warp_alpha(self, placement: _Placement, shear: Tensor | float = 0.0) -> Tensor:
        grid = self._make_sprite_grid(placement, shear)
        return _warp_images(self.alphas[placement.sprite_index], grid)

    def _sample_illumination(self, rng: ParameterSampler, placement: _Placement) -> Tensor:
        """Return the `(n, 3, H, W)` gain that shadows on the ground and on a wall leave."""
        _, x, y, height, width = placement
        on_ground = placement._replace(
            height=height * (rng.sample_log_uniform(0.04, 0.5) * rng.sample_sign(0.6)),
            y=y - rng.sample_uniform(0, 3),
            width=width * rng.sample_uniform(1, 2.5),
        )
        ground = self._warp_alpha(on_ground, height * rng.sample_normal())
        ground = _apply_gaussian_blur(ground, rng.sample_log_uniform(0.4, 4))
        ground = ground * rng.sample_uniform(0.15, 0.9) * rng.sample_bernoulli(0.6)
        scale = rng.sample_uniform(0.7, 1.15)
        on_wall = placement._replace(
            x=x + 0.3 * height * rng.sample_normal(),
            y=y - height * rng.sample_uniform(0, 0.2),
            height=height * scale,
            width=width * scale,
        )
        wall = _apply_gaussian_blur(self._warp_alpha(on_wall), rng.sample_log_uniform(1.2, 10))
        wall *= rng.sample_uniform(0.1, 0.6) * rng.sample_bernoulli(0.4)
        distance_sq = ((self.x - x) / 0.25) ** 2 + ((self.y - y) / 0.05) ** 2
        ambient = (1 + distance_sq / height**2) ** -2 * rng.sample_uniform(-0.3, 0.6).relu()
        contact = self._sample_contact_shadow(rng, placement)
        gain = (1 - ground) * (1 - wall) * (1 - ambient) * (1 - contact)
        return gain ** (1 + 0.06 * rng.sample_normal(3))

    def _sample_contact_shadow(self, rng: ParameterSampler, placement: _Placement) -> Tensor:
        """Return the sharp shadow of an overhead light: an ellipse, or a patch under each shoe."""
        _, x, y, height, _ = placement
        dx, up = (self.x - x) / height + 0.05 * rng.sample_normal(), (y - self.y) / height
        radius_sq = (dx / rng.sample_uniform(0.08, 0.3)) ** 2
        dy = up + rng.sample_uniform(-0.015, 0.02)
        radius_sq = radius_sq + (dy / rng.sample_log_uniform(0.012, 0.05)) ** 2
        shifted = placement._replace(
            x=x + 0.025 * height * rng.sample_normal(),
            y=y + height * rng.sample_uniform(0.01, 0.045),
        )
        patches = self._warp_alpha(shifted) * (up < rng.sample_uniform(0, 0.03))
        shadow = torch.where(rng.sample_bernoulli(0.5), (radius_sq < 1).float(), patches)
        sigma = rng.sample_log_uniform(0.4, 1.3)
        shadow = _apply_gaussian_blur(shadow, sigma, sigma * rng.sample_uniform(1, 2.5))
        return shadow * rng.sample_uniform(0.25, 0.8) * rng.sample_bernoulli(0.25)

    def _render_subjects(
        self, rng: ParameterSampler, placement: _Placement, backgrounds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the subjects' alpha `(n, 1, H, W)` and colors `(n, 3, H, W)`."""
        sprite_index, height = placement.sprite_index, placement.height
        wrinkles = rng.sample_smooth_noise(CROP_SIZE, (10, 8), 2) * rng.sample_uniform(0, 0.018)
        grid = self._make_sprite_grid(placement, 0.04 * height * rng.sample_normal()) + wrinkles
        alpha = _warp_images(self.alphas[sprite_index], grid)
        parts = _warp_images(self.parts[sprite_index].float(), grid, "nearest").long()
        # Undo the blur of bilinear sampling, which grows with the magnification.
        alpha = ((alpha - 0.5) * (1.3 * height / BODY_HEIGHT).clamp_min(1) + 0.5).clamp_(0, 1)

        def gather_by_part(values: Tensor) -> Tensor:
            index = parts.flatten(2).expand(-1, values.shape[1], -1)
            return values.flatten(2).gather(2, index).unflatten(2, CROP_SIZE)

        colors = gather_by_part(_sample_part_colors(rng, backgrounds))
        fabric, pattern = (self.textures[rng.sample_indices(len(self.textures))] for _ in range(2))
        contrast = gather_by_part(rng.sample_uniform(0, 1, len(Part)).transpose(1, 2) ** 3) * 0.3
        has_pattern = (parts >= Part.TRUNK) * rng.sample_bernoulli(0.25)
        colors.lerp_(sample_colors(rng, 0.03, 1.0), has_pattern * (4 * pattern - 2).clamp_(0, 1))
        # Light from one side, with the blurred alpha as the surface's height map.
        relief = _apply_gaussian_blur(alpha, SHADING_RADIUS * height)
        slope = relief.diff(dim=3, prepend=relief[..., :1]) * 3 * SHADING_RADIUS * height
        shading = (2 * slope + fabric).tanh_() * rng.sample_normal()
        shading = shading * rng.sample_log_uniform(0.03, 0.6)
        return alpha, colors * (contrast * fabric + shading).exp_()


def _make_batch_samplers(count: int, generator: torch.Generator) -> list[ParameterSampler]:
    starts = range(0, count, RENDER_BATCH_SIZE)
    return [ParameterSampler(min(RENDER_BATCH_SIZE, count - start), generator) for start in starts]


def _render_sprites(rng: ParameterSampler) -> Sprites:
    """Render subjects mostly in side view, some with very short or very long strides."""
    traits = sample_subjects(rng.count, 1, rng.generator)
    traits["view"] = torch.where(
        rng.sample_bernoulli(0.45), math.pi / 2 + 0.5 * rng.sample_normal(), traits["view"]
    )
    traits["stride"] *= torch.where(
        rng.sample_bernoulli(0.6), rng.sample_uniform(0.9, 1.3), rng.sample_uniform(0.1, 1.5)
    )
    alphas, parts = render_sprites(traits, POSES_PER_SUBJECT, BODY_HEIGHT)
    # Warping samples one pixel beyond the contour, and repeats the sprite's border outside it.
    parts = parts.where(alphas > 0.01, F.max_pool2d(parts, 3, stride=1, padding=1))
    return Sprites(F.pad(alphas[..., 1:-1, 1:-1], (1, 1, 1, 1)), parts)


def _sample_part_colors(rng: ParameterSampler, backgrounds: Tensor) -> Tensor:
    """Return a color for each `Part`, `(n, 3, parts, 1)`."""
    upper, lower = (half.mean((2, 3), keepdim=True) for half in backgrounds.chunk(2, dim=2))
    sample_flag = rng.sample_bernoulli

    def sample_garment(background_color: Tensor) -> Tensor:
        color = torch.where(
            sample_flag(0.45), sample_colors(rng, 0.02, 0.25), sample_colors(rng, 0.1, 1.0)
        )
        gain = (0.1 * rng.sample_normal() + 0.03 * rng.sample_normal(3)).exp()
        return torch.where(sample_flag(CAMOUFLAGE_PROBABILITY), background_color * gain, color)

    skin = rng.sample_uniform(0.2, 0.95) * torch.tensor([1.0, 0.78, 0.65]).view(3, 1, 1)
    skin = skin * torch.where(sample_flag(0.3), to_grayscale(upper) / to_grayscale(skin), 1)
    shirt, trousers = sample_garment(upper), sample_garment(lower)
    sleeves = torch.where(
        sample_flag(0.8), shirt * (0.12 * rng.sample_normal()).exp(), sample_garment(upper)
    )
    hair = torch.where(sample_flag(0.6), sample_colors(rng, 0.02, 0.3), sample_garment(upper))
    colors = {
        Part.SHINS: torch.where(sample_flag(0.85), trousers, skin),
        Part.SHOES: sample_garment(lower),
        Part.THIGHS: trousers,
        Part.HAIR: hair,
        Part.HEAD: torch.where(sample_flag(0.75), skin, hair),  # from behind, only hair shows
        Part.HANDS: skin,
        Part.TRUNK: shirt,
        Part.BAG: sample_garment(upper),
        Part.FOREARMS: torch.where(sample_flag(0.7), sleeves, skin),
        Part.SLEEVES: sleeves,
    }
    return torch.cat([colors[part] for part in Part], dim=2)


def _simulate_camera(
    rng: ParameterSampler, frames: Tensor, backgrounds: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply one lens, sensor and codec to both. The background, a median, gets less noise."""
    size = (frames.shape[2], frames.shape[3])
    light_std = rng.sample_log_uniform(0.005, 0.12)
    light = 1 + light_std * (rng.sample_normal() + rng.sample_smooth_noise(size, (64, 48)))
    frames = frames * light * (1 + rng.sample_log_uniform(0.002, 0.03) * rng.sample_normal(3))
    exposure = torch.where(rng.sample_bernoulli(0.1), rng.sample_uniform(1.2, 2), 1)
    glare = rng.sample_uniform(0, 0.5) ** 2 * rng.sample_bernoulli(0.5)
    sigma_y = rng.sample_log_uniform(0.3, 1.3)
    sharpening = rng.sample_uniform(0, 1.5) * rng.sample_bernoulli(0.4)
    sigma_x = sigma_y + rng.sample_uniform(0, 1) * rng.sample_bernoulli(0.3)
    noise_std, dct_step = rng.sample_log_uniform(0.001, 0.035), rng.sample_log_uniform(0.004, 0.12)
    saturation = rng.sample_uniform(0.3, 1.1) * ~rng.sample_bernoulli(GRAYSCALE_PROBABILITY)

    def degrade(images: Tensor, noise_gain: float, extra_sigma: Tensor | float) -> Tensor:
        images = (images * exposure * (1 - glare) + glare).clamp_(0, 1)
        luma = to_grayscale(images)
        chroma = F.avg_pool2d(images - luma, 2)  # codecs subsample it
        chroma_noise = rng.sample_smooth_noise((size[0] // 2, size[1] // 2), (3, 3), 3)
        chroma += 0.5 * noise_gain * noise_std * chroma_noise
        luma = _apply_gaussian_blur(luma, sigma_y + extra_sigma, sigma_x + extra_sigma)
        luma += sharpening * (luma - _apply_gaussian_blur(luma, torch.ones_like(sigma_y)))
        luma = luma + noise_gain * noise_std * rng.sample_normal(1, size)
        luma = _quantize_dct(luma, noise_gain * dct_step)
        return (luma + saturation * F.interpolate(chroma, size, mode="bilinear")).clamp_(0, 1)

    return degrade(frames, 1, 0), degrade(backgrounds, 0.4, rng.sample_uniform(-0.5, 0.5).relu())


def _apply_gaussian_blur(images: Tensor, sigma: Tensor, sigma_x: Tensor | None = None) -> Tensor:
    """Blur `(n, C, H, W)` images by `(n, 1, 1, 1)` sigmas. `sigma_x` defaults to `sigma`."""

    def make_matrix(length: int, sigma: Tensor) -> Tensor:
        exponents = -0.5 * (torch.arange(1 - length, length) / sigma[..., 0]) ** 2
        # The clamp avoids denormal weights, which are slow.
        rows = exponents.clamp_min(-20).exp().unfold(2, length, 1).flip(2)
        return rows / rows.sum(3, keepdim=True)

    x_matrix = make_matrix(images.shape[3], sigma if sigma_x is None else sigma_x)
    return make_matrix(images.shape[2], sigma) @ images @ x_matrix.mT


def _quantize_dct(images: Tensor, step: Tensor) -> Tensor:
    """Round each block's DCT coefficients to multiples of `step`, as a codec does."""
    index = torch.arange(DCT_BLOCK_SIZE)
    basis = F.normalize(torch.cos(math.pi / DCT_BLOCK_SIZE * index[:, None] * (index + 0.5)), dim=1)
    y_dct, x_dct = (torch.block_diag(*[basis] * (n // DCT_BLOCK_SIZE)) for n in images.shape[2:])
    return y_dct.T @ ((y_dct @ images @ x_dct.T / step).round_() * step) @ x_dct


def _warp_images(images: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    grid = grid.permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, mode, padding_mode="border", align_corners=False)
