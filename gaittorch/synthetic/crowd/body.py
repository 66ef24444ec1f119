"""Pose a skeleton at each phase of the gait cycle, and cover it with axis-aligned ellipsoids."""

import math
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.ops.segments import arange_like
from gaittorch.synthetic.crowd.subjects import Traits

ARM_SWING = 0.22  # radians
HIP_JOINT_OFFSET = 0.5  # of `hip_width`


class Leg(NamedTuple):
    hip: Tensor
    knee: Tensor
    ankle: Tensor
    heel: Tensor
    ball: Tensor
    toe: Tensor


class Spine(NamedTuple):
    """Joint positions relative to the pelvis."""

    waist: Tensor
    chest: Tensor
    yoke: Tensor  # between the shoulders
    nape: Tensor
    head: Tensor


class Arm(NamedTuple):
    shoulder: Tensor
    elbow: Tensor
    wrist: Tensor
    fingers: Tensor


class Part(IntEnum):
    """A body region of one color. Higher values are drawn over lower ones."""

    SHINS = 0
    SHOES = 1
    THIGHS = 2
    HAIR = 3
    HEAD = 4
    HANDS = 5
    TRUNK = 6
    BAG = 7
    FOREARMS = 8
    SLEEVES = 9


class Ellipsoid(NamedTuple):
    center: Tensor
    radii: Tensor  # three semi-axes, or one for a sphere


class Chain(NamedTuple):
    """Ellipsoids of which each consecutive pair is joined by its convex hull."""

    ellipsoids: list[Ellipsoid]
    parts: list[Part]  # one per pair


class Body(NamedTuple):
    """K ellipsoids, the lowest of which touches the ground, and the pairs that are joined."""

    centers: Tensor  # (B, K, T, 3)
    radii: Tensor  # (B, K, T, 3)
    links: Tensor  # (2, pairs)
    parts: list[Part]  # one per pair


def build_body(traits: Traits, phase: Tensor) -> Body:
    """Return the clothed bodies at `(B, 1, T, 1)` phases. The left heel strikes at phase 0."""
    leg, spine = pose_legs(traits, phase), _pose_spine(traits, phase)
    arm = _pose_arms(traits, phase, spine.yoke)
    clothed = _build_legs(traits, leg) + _build_trunk(traits, spine, leg)
    clothed += _build_arms(traits, arm, spine)
    chains = [
        *_apply_jitter(clothed, traits["clothing_jitter"]),
        *_apply_jitter(_build_head(traits, spine), traits["head_jitter"]),
        *_build_bags(traits, spine, arm),
    ]
    ellipsoids: list[Ellipsoid] = []
    links: list[tuple[int, int]] = []
    parts: list[Part] = []
    for chain, chain_parts in chains:
        side_count = max(ellipsoid.center.shape[1] for ellipsoid in chain)
        shape = (len(phase), side_count, phase.shape[2], 3)
        for side in range(side_count):
            links += pairwise(range(len(ellipsoids), len(ellipsoids) + len(chain)))
            ellipsoids += [Ellipsoid(*(x.expand(shape)[:, side] for x in item)) for item in chain]
            parts += chain_parts
    centers, radii = (torch.stack(fields, dim=1) for fields in zip(*ellipsoids, strict=True))
    centers[..., 2] -= (centers[..., 2] - radii[..., 2]).amin(1, keepdim=True)
    return Body(centers, radii, torch.tensor(links, device=phase.device).T, parts)


def _make_vector(forward: Tensor | float, left: Tensor | float, up: Tensor | float) -> Tensor:
    """Broadcast and concatenate three coordinates, of which at least one is a tensor."""
    reference = next(x for x in (forward, left, up) if isinstance(x, Tensor))
    values = (
        x if isinstance(x, Tensor) else reference.new_full((), x) for x in (forward, left, up)
    )
    return torch.cat(torch.broadcast_tensors(*values), dim=-1)


def pose_legs(traits: Traits, phase: Tensor) -> Leg:
    side, side_phase = _split_sides(phase)
    weights = _make_periodic_weights(side_phase, traits["thigh_curve"].shape[-1])
    thigh, bend, lift = (
        (weights * traits[f"{name}_curve"]).sum(-1, keepdim=True)
        for name in ("thigh", "knee", "foot")
    )
    stride = traits["stride"]
    thigh = 0.1 + stride * (thigh - 0.1) + traits["crouch"] / 2
    bend = (traits["knee_lift"] * stride.abs() ** 0.3 * bend + traits["crouch"]).clamp_min(-0.03)
    lift = lift * stride.abs().sqrt() - traits["heel"]
    # The pelvis shifts over the stance foot, so relative to it both feet shift the other way.
    sway = -traits["sway"] * (phase - 0.3).sin()
    hip = _make_vector(
        0.005 * side_phase.cos(),
        side * HIP_JOINT_OFFSET * traits["hip_width"],
        0.003 * side_phase.sin(),
    )
    knee = hip + traits["thigh"] * _point_down(thigh, side * traits["knee_out"] + sway)
    outward = traits["shin_out"] + traits["heel_whip"] * bend
    ankle = knee + traits["shin"] * _point_down(thigh - bend, side * outward + sway)
    toe_out, foot = side * traits["toe_out"], traits["foot"]
    sole, foot_direction = (
        ankle + 0.026 * _point_down(lift, 0 * lift),
        _point_down(lift + math.pi / 2, toe_out),
    )
    ball = sole + 0.6 * foot * foot_direction
    toe = ball + 0.28 * foot * _point_down(lift.maximum(lift / 2) + math.pi / 2, toe_out)
    return Leg(hip, knee, ankle, sole - 0.14 * foot * foot_direction, ball, toe)


def compute_stride_length(traits: Traits) -> Tensor:
    """Return the `(B,)` distances per cycle: twice the ankle separation at heel strike."""
    left, right = pose_legs(traits, 0 * traits["phase"]).ankle[:, :, 0, 0].unbind(1)
    return 2 * (left - right)


def _pose_spine(traits: Traits, phase: Tensor) -> Spine:
    lean = traits["lean"] + 0.012 * (2 * phase - 1).sin()
    tilt, trunk = traits["tilt"] + traits["rock"] * (phase - 0.3).sin(), traits["trunk"]
    waist = 0.32 * trunk * _point_up(lean + traits["sway_back"], tilt)
    chest = waist + 0.38 * trunk * _point_up(lean - traits["sway_back"], tilt)
    yoke = chest + 0.3 * trunk * _point_up(lean + traits["stoop"] - 0.2, tilt)
    nape = yoke + 0.04 * _point_up(lean + traits["stoop"], tilt)
    head = nape + traits["neck"] * _point_up(lean + traits["neck_bend"], traits["head_tilt"])
    return Spine(waist, chest, yoke, nape, head)


def _pose_arms(traits: Traits, phase: Tensor, yoke: Tensor) -> Arm:
    """Swing each arm in antiphase with the leg on its side."""
    side, side_phase = _split_sides(phase)
    width, ease = traits["shoulder_width"], traits["ease"]
    forward = traits["shoulder_roll"] - traits["twist"] * width * side_phase.cos()
    shoulder = yoke + _make_vector(forward, side * width, -traits["shoulder_drop"])
    amplitude = ARM_SWING * traits["arm_log_amplitude"].exp().clamp_max(2.2) * traits["stride"]
    amplitude = amplitude * (1 - traits["still_arm"])
    upper = traits["arm_rest"] - amplitude * (side_phase - traits["arm_lag"]).cos()
    swing = -amplitude * (side_phase - traits["arm_lag"] - 0.3).cos()
    bend = (traits["elbow_bend"] + traits["elbow_swing"] * swing).clamp_min(0.05)
    elbow = shoulder + traits["upper_arm"] * _point_down(
        upper, side * (traits["arm_out"] + 2 * ease)
    )
    outward = traits["forearm_out"] - traits["forearm_cross"] * swing - 0.3 * traits["raised_arm"]
    forearm = _point_down(upper + bend + traits["raised_arm"], side * outward)
    wrist = elbow + traits["forearm"] * forearm
    return Arm(shoulder, elbow, wrist, wrist + 0.42 * traits["forearm"] * forearm)


def _split_sides(phase: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sign of each side (left 1, right -1) and its phase."""
    side = phase.new_tensor([1.0, -1.0]).view(1, 2, 1, 1)
    return side, phase + (1 - side) * (math.pi / 2)


def _point_down(forward: Tensor, left: Tensor) -> Tensor:
    """Return the downward unit vector, rotated by the angles `forward` and `left`."""
    cosine = left.cos()
    return _make_vector(forward.sin() * cosine, left.sin(), -forward.cos() * cosine)


def _point_up(forward: Tensor, left: Tensor) -> Tensor:
    return _point_down(math.pi - forward, left)


def _make_periodic_weights(phase: Tensor, count: int) -> Tensor:
    """Return trigonometric interpolation weights for an even `count` of periodic samples."""
    offsets = phase - arange_like(count, phase) * (math.tau / count)
    harmonics = sum((harmonic * offsets).cos() for harmonic in range(1, count // 2))
    return (1 + 2 * harmonics + (count // 2 * offsets).cos()) / count


def _make_chain(part: Part, *ellipsoids: Ellipsoid) -> Chain:
    return Chain([*ellipsoids], [part] * (len(ellipsoids) - 1))


def _apply_jitter(chains: list[Chain], jitter: Tensor) -> list[Chain]:
    """Shift and scale each ellipsoid by `(B, 1, ellipsoids, 6)` fractions of its radii."""
    rows = iter(jitter.split(1, dim=2))
    sagittal_mask = jitter.new_tensor([1, 0, 1])

    def perturb(ellipsoid: Ellipsoid) -> Ellipsoid:
        (center, radii), (shift, log_scale) = ellipsoid, next(rows).chunk(2, dim=3)
        return Ellipsoid(center + radii * shift * sagittal_mask, radii * log_scale.exp())

    return [Chain([*map(perturb, ellipsoids)], parts) for ellipsoids, parts in chains]


def _build_legs(traits: Traits, leg: Leg) -> list[Chain]:
    ease, cuff, shoe = traits["trousers"], traits["trouser_leg"], traits["shoe"]
    top = traits["thigh_radius"] + ease / 2
    knee = traits["knee_radius"].maximum(traits["knee_radius"] + ease + 0.4 * cuff - 0.012)
    calf = traits["calf_radius"].maximum((cuff > 0) * (knee + cuff) / 2)
    ankle = (0.6 * traits["calf_radius"]).maximum(cuff)
    calf_offset = _make_vector(-0.2 * traits["calf_radius"], 0, 0)
    limb = [
        Ellipsoid(leg.hip.lerp(leg.knee, 0.12), top),
        Ellipsoid(leg.hip.lerp(leg.knee, 0.55), 0.58 * top + 0.46 * knee),
        Ellipsoid(leg.knee, knee),
        Ellipsoid(leg.knee.lerp(leg.ankle, 0.35) + calf_offset, calf),
        Ellipsoid(leg.knee.lerp(leg.ankle, 0.92), _make_vector(ankle, 0.9 * ankle, 0.02)),
        Ellipsoid(leg.heel, shoe),
    ]
    ball = Ellipsoid(leg.ball, _make_vector(shoe, 1.4 * shoe, 0.9 * shoe))
    return [
        Chain(limb, [Part.THIGHS, Part.THIGHS, Part.SHINS, Part.SHINS, Part.SHOES]),
        _make_chain(Part.SHOES, Ellipsoid(leg.ankle, shoe), ball, Ellipsoid(leg.toe, 0.75 * shoe)),
    ]


def _build_trunk(traits: Traits, spine: Spine, leg: Leg) -> list[Chain]:
    def get_radii(name: str, ease: Tensor) -> Tensor:
        return _make_vector(
            traits[f"{name}_depth"] + ease, traits[f"{name}_width"] + 0.7 * ease, 0.035
        )

    ease, billow = traits["ease"], _make_vector(traits["billow"], 0, 0)
    chest, hips = get_radii("chest", ease), get_radii("hip", traits["trousers"] / 2)
    waist, hem = get_radii("waist", ease), get_radii("hip", traits["hem_ease"])
    # Loose cloth hangs from the chest to the hem, which hides the waist.
    waist = waist + traits["drape"] * ((chest + hem) / 2 - waist).clamp_min(0)
    belly = _make_vector(0.6 * (traits["waist_depth"] - 0.06), 0, 0)
    bust = _make_vector(0.004 - 0.004 * traits["male"], 0, 0)
    seat = _make_vector(-traits["seat"], 0, 0)
    yoke = _make_vector(
        0.72 * traits["chest_depth"] + ease, 0.9 * traits["chest_width"], 0.026 + ease / 2
    )
    collar = traits["neck_radius"] + traits["collar"] + ease / 3
    top = [
        Ellipsoid(spine.nape, _make_vector(1.1 * collar, 1.1 * collar, 0.015 + traits["collar"])),
        Ellipsoid(spine.yoke, yoke),
        Ellipsoid(spine.chest + bust, chest),
        Ellipsoid(spine.waist + belly + billow, waist),
        Ellipsoid(
            seat + billow + _make_vector(0, 0, -traits["hem"]), hem * hem.new_tensor([1, 1, 0.3])
        ),
    ]
    pelvis = [
        Ellipsoid(spine.waist, get_radii("waist", 0 * ease)),
        Ellipsoid(seat, hips * hips.new_tensor([1, 1, 1.6])),
    ]
    length, skirt = (
        traits["skirt"],
        [Ellipsoid(seat, hips.lerp(hem, (traits["skirt"] > 0).to(hem)))],
    )
    for level in (length.clamp_max(1) * 0.6, length.clamp_max(1), length):
        leg_points = leg.hip.lerp(leg.knee, level.clamp_max(1))
        leg_points = leg_points + (level - 1).clamp_min(0) * (leg.ankle - leg.knee)
        leg_gap = (leg_points[:, :1, :, :1] - leg_points[:, 1:, :, :1]).abs()
        flare = traits["flare"] * level
        depth = (0.42 * leg_gap + 0.045).maximum(traits["hip_depth"]) + flare
        radii = _make_vector(depth, traits["hip_width"] + flare, 0.012) * (length > 0)
        skirt.append(Ellipsoid(leg_points.mean(1, keepdim=True), radii))
    return [
        _make_chain(Part.TRUNK, *top),
        _make_chain(Part.THIGHS, *pelvis),
        _make_chain(Part.TRUNK, *skirt),
    ]


def _build_arms(traits: Traits, arm: Arm, spine: Spine) -> list[Chain]:
    radius, sleeve, cuff = traits["arm_radius"], traits["sleeve"], traits["cuff"]
    elbow = 0.82 * radius + (cuff > 0) * (sleeve + 0.003)
    limb = [
        Ellipsoid(spine.nape, 0.6 * traits["neck_radius"] + sleeve),
        Ellipsoid(arm.shoulder, 1.05 * radius + sleeve),
        Ellipsoid(arm.elbow, elbow),
        Ellipsoid(arm.wrist, 0.5 * radius + cuff * (sleeve + 0.003)),
    ]
    palm = Ellipsoid(arm.wrist.lerp(arm.fingers, 0.5), 0.005 + radius / 2)
    return [
        Chain(limb, [Part.TRUNK, Part.SLEEVES, Part.FOREARMS]),
        _make_chain(Part.HANDS, palm, Ellipsoid(arm.fingers, radius / 2)),
    ]


def _build_head(traits: Traits, spine: Spine) -> list[Chain]:
    depth, width, height = (traits[f"head_{name}"] for name in ("depth", "width", "height"))
    skull, head, nod = _make_vector(depth, width, height), spine.head, traits["nod"]

    def locate(forward: Tensor, up: Tensor) -> Tensor:
        return head + _make_vector(forward + nod * up, 0, up - nod * forward)

    hair, hat, hair_length = traits["hair"], traits["hat"], traits["long_hair"]
    crown = Ellipsoid(
        locate(traits["hair_offset"] - hair / 2, (hair + hat) / 2), skull + 0.7 * (hair + hat)
    )
    hair_radii = _make_vector(0.6 * depth, width * traits["long_hair_width"], 0.02) * (
        hair_length > 0
    )
    bun_angle, ponytail = traits["bun_height"], traits["ponytail"]
    bun = locate(-(depth + 0.6 * traits["bun"]) * bun_angle.cos(), height * bun_angle.sin())
    brim = (hat > 0) * _make_vector(depth, width, 0.008)
    hood = spine.nape + _make_vector(-0.02 - traits["hood"], 0, -0.01)
    neck, hood_radius = traits["neck_radius"], traits["hood"]
    return [
        _make_chain(
            Part.HEAD,
            Ellipsoid(spine.nape, neck),
            Ellipsoid(locate(-0.15 * depth, -0.4 * height), neck),
        ),
        _make_chain(
            Part.HEAD,
            Ellipsoid(locate(0.45 * depth, -1.0 * height), 0.5 * skull),
            Ellipsoid(head, skull),
        ),
        _make_chain(
            Part.HAIR,
            crown,
            Ellipsoid(
                head + _make_vector(-0.3 * depth - 0.4 * hair_length, 0, -hair_length), hair_radii
            ),
        ),
        _make_chain(
            Part.HAIR,
            Ellipsoid(bun, traits["bun"]),
            Ellipsoid(bun + _make_vector(-0.2 * ponytail, 0, -ponytail), 0.6 * traits["bun"]),
        ),
        _make_chain(
            Part.HAIR,
            Ellipsoid(locate(0 * depth, 0.3 * height), brim),
            Ellipsoid(locate(traits["brim"], 0.2 * height), brim),
        ),
        _make_chain(
            Part.TRUNK,
            Ellipsoid(spine.yoke, hood_radius),
            Ellipsoid(hood, _make_vector(hood_radius, 1.6 * hood_radius, hood_radius)),
        ),
    ]


def _build_bags(traits: Traits, spine: Spine, arm: Arm) -> list[Chain]:
    size = traits["backpack"]
    pack_offset = _make_vector(
        -(traits["chest_depth"] + 0.7 * size) * (size > 0), 0, -traits["backpack_drop"]
    )
    pack_radii = _make_vector(size, 1.7 * size, 0.8 * size)
    side, bag, shape = traits["bag_side"], traits["bag"], traits["bag_shape"]
    hand = (side * arm.fingers).sum(1, keepdim=True) + _make_vector(0, 0, -0.8 * bag)
    hip = traits["bag_offset"] + _make_vector(
        0, (2 * side[:, :1] - 1) * (traits["hip_width"] + 0.03), 0
    )
    center = hip.lerp(hand, traits["bag_in_hand"]) * (bag > 0)
    offset, bag_radii = (
        _make_vector(0, 0, 0.55 * bag / shape),
        _make_vector(bag * shape, 0.4 * bag, 0.3 * bag),
    )
    return [
        _make_chain(
            Part.BAG,
            Ellipsoid(spine.chest.lerp(spine.yoke, 0.6) + pack_offset, 0.8 * pack_radii),
            Ellipsoid(spine.waist + pack_offset + _make_vector(0, 0, size), pack_radii),
        ),
        _make_chain(
            Part.BAG,
            Ellipsoid(center + offset, 0.9 * bag_radii),
            Ellipsoid(center - offset, bag_radii),
        ),
    ]
