"""Sample the body shape, gait, hair, clothes and accessories of synthetic subjects.

A garment or an accessory of size 0 is absent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gaittorch.synthetic.sampling import ParameterSampler

type Traits = dict[str, Tensor]


class LengthPrior(NamedTuple):
    """A log-normal length. All fields but `median` apply to its logarithm."""

    median: float
    subject_std: float
    weight: float = 0.0  # per standard deviation of body weight
    male: float = 0.0  # added for men, and subtracted for women
    stature: float = 0.0


class GaitPrior(NamedTuple):
    """A normally distributed angle or offset."""

    mean: float
    subject_std: float
    sequence_std: float  # between one subject's sequences
    asymmetry_std: float = 0.0  # between one subject's left and right sides


JITTER_STD = 0.04  # of each ellipsoid's center and radii, as a fraction of its radius
HEAD_ELLIPSOID_COUNT, CLOTHED_ELLIPSOID_COUNT = 12, 26

# Widths and depths are semi-axes.
LENGTH_PRIORS = {
    "thigh": LengthPrior(0.234, 0.035, stature=0.015),
    "shin": LengthPrior(0.229, 0.035, stature=0.015),
    "trunk": LengthPrior(0.282, 0.035),
    "neck": LengthPrior(0.1, 0.08, weight=-0.03),
    "upper_arm": LengthPrior(0.168, 0.035, male=0.01),
    "forearm": LengthPrior(0.148, 0.04, male=0.015),
    "foot": LengthPrior(0.118, 0.05, male=0.03),
    "head_depth": LengthPrior(0.055, 0.04, 0.01, stature=-0.04),
    "head_width": LengthPrior(0.044, 0.04, 0.015, stature=-0.04),
    "head_height": LengthPrior(0.054, 0.04, stature=-0.04),
    "neck_radius": LengthPrior(0.031, 0.06, 0.07, 0.06),
    "shoulder_width": LengthPrior(0.097, 0.04, 0.04, 0.045),
    "chest_width": LengthPrior(0.083, 0.035, 0.065, 0.03),
    "chest_depth": LengthPrior(0.066, 0.05, 0.095),
    "waist_width": LengthPrior(0.078, 0.04, 0.115, 0.04),
    "waist_depth": LengthPrior(0.06, 0.06, 0.15, 0.03),
    "hip_width": LengthPrior(0.098, 0.03, 0.06, -0.04),
    "hip_depth": LengthPrior(0.066, 0.05, 0.095, -0.02),
    "thigh_radius": LengthPrior(0.049, 0.04, 0.085, -0.03),
    "knee_radius": LengthPrior(0.032, 0.04, 0.055),
    "calf_radius": LengthPrior(0.033, 0.05, 0.07),
    "arm_radius": LengthPrior(0.026, 0.06, 0.11, 0.04),
}


GAIT_PRIORS = {
    "lean": GaitPrior(0.02, 0.04, 0.012),
    "sway_back": GaitPrior(0.0, 0.07, 0.01),
    "stoop": GaitPrior(0.12, 0.1, 0.025),
    "neck_bend": GaitPrior(0.3, 0.13, 0.06),
    "nod": GaitPrior(0.1, 0.12, 0.12),
    "tilt": GaitPrior(0.0, 0.015, 0.008),
    "head_tilt": GaitPrior(0.0, 0.04, 0.03),
    "sway": GaitPrior(0.025, 0.01, 0.003),
    "rock": GaitPrior(0.015, 0.014, 0.004),
    "twist": GaitPrior(0.08, 0.04, 0.015),
    "boxiness": GaitPrior(0.04, 0.02, 0.005),
    "seat": GaitPrior(0.008, 0.005, 0.0),
    "shoulder_drop": GaitPrior(0.014, 0.008, 0.002, 0.003),
    "shoulder_roll": GaitPrior(0.0, 0.008, 0.002),
    "stride": GaitPrior(0.96, 0.1, 0.06),
    "crouch": GaitPrior(-0.02, 0.06, 0.015),
    "knee_lift": GaitPrior(0.92, 0.09, 0.025, 0.02),
    "knee_out": GaitPrior(-0.025, 0.022, 0.005, 0.006),
    "shin_out": GaitPrior(-0.02, 0.028, 0.006, 0.008),
    "heel_whip": GaitPrior(0.02, 0.05, 0.01, 0.02),
    "toe_out": GaitPrior(0.14, 0.11, 0.02, 0.04),
    "arm_rest": GaitPrior(-0.06, 0.07, 0.025, 0.025),
    "arm_log_amplitude": GaitPrior(0.0, 0.4, 0.17, 0.22),
    "arm_lag": GaitPrior(0.1, 0.2, 0.08),
    "arm_out": GaitPrior(0.12, 0.04, 0.013, 0.015),
    "elbow_bend": GaitPrior(0.36, 0.12, 0.04, 0.04),
    "elbow_swing": GaitPrior(0.9, 0.35, 0.1, 0.1),
    "forearm_out": GaitPrior(0.04, 0.07, 0.02, 0.03),
    "forearm_cross": GaitPrior(0.3, 0.25, 0.06, 0.1),
}

# The mean angle in degrees at each tenth of the cycle from heel strike, and its standard deviation
# between subjects: the thigh from the vertical, knee flexion, and the foot's pitch (toes up).
JOINT_CURVES = {
    "thigh_curve": ((23, 20, 10, -1, -10, -17, -11, 8, 22, 25), 1.5),
    "knee_curve": ((4, 17, 16, 8, 6, 11, 37, 61, 52, 17), 3.5),
    "foot_curve": ((20, 2, 0, -1, -5, -17, -55, -52, -22, 8), 4.0),
}


def sample_identities(rng: ParameterSampler) -> Traits:
    """Sample everything that persists across a subject's sequences."""
    bodies = _sample_bodies(rng)
    return bodies | sample_hair(bodies, rng) | sample_clothes(bodies, rng)


def _sample_bodies(rng: ParameterSampler) -> Traits:
    """Sample the entries of the three tables, and `male`, which is about 1 or -1."""
    male = rng.sample_sign(0.55) + 0.3 * rng.sample_normal()
    weight, stature = rng.sample_normal(), rng.sample_normal() + 0.5 * male
    weight = weight + 0.15 * weight.square() - 0.1  # body weight is skewed to the right
    traits = {"male": male}
    for name, length in LENGTH_PRIORS.items():
        log_scale = length.subject_std * rng.sample_normal() + length.weight * weight
        log_scale = log_scale + length.male * male + length.stature * stature
        traits[name] = length.median * log_scale.exp()
    for name, prior in GAIT_PRIORS.items():
        traits[name] = prior.mean + prior.subject_std * rng.sample_normal()
        if prior.asymmetry_std:
            traits[name] = traits[name] + prior.asymmetry_std * rng.sample_normal(2)
    traits["arm_out"] += 0.015 * (weight + male)
    traits["knee_out"] += 0.008 * (weight + male)
    traits["toe_out"] += 0.04 * male
    for name, (degrees, std) in JOINT_CURVES.items():
        size = (1, len(degrees))
        noise = rng.sample_normal(1, size) + 0.3 * rng.sample_normal(2, size)
        noise = (noise + noise.roll(1, -1)) / 2**0.5
        traits[name] = torch.deg2rad(noise.new_tensor(degrees) + std * noise)
    return traits


def perturb_gait(traits: Traits, rng: ParameterSampler) -> Traits:
    """Add the variation between one subject's sequences."""
    return traits | {
        name: traits[name] + prior.sequence_std * rng.sample_normal(traits[name].shape[1])
        for name, prior in GAIT_PRIORS.items()
    }


def sample_hair(bodies: Traits, rng: ParameterSampler) -> Traits:
    is_woman = bodies["male"] < 0
    is_long = rng.sample_bernoulli(0.05) | (is_woman & rng.sample_bernoulli(0.5))
    is_tied = ~is_long & is_woman & rng.sample_bernoulli(0.6)
    return {
        "hair": rng.sample_uniform(0.001, 0.009) + 0.005 * is_long,
        "head_jitter": JITTER_STD * rng.sample_normal(1, (HEAD_ELLIPSOID_COUNT, 6)),
        "hair_offset": 0.005 * rng.sample_normal(),
        "long_hair": is_long * rng.sample_uniform(0.04, 0.17),
        "long_hair_width": rng.sample_uniform(0.75, 1.15),
        "bun": is_tied * rng.sample_uniform(0.014, 0.03),
        "bun_height": rng.sample_uniform(-0.6, 0.8),
        "ponytail": is_tied * rng.sample_bernoulli(0.65) * rng.sample_uniform(0.03, 0.13),
    }


def sample_clothes(bodies: Traits, rng: ParameterSampler) -> Traits:
    """Sample clothes, from a tight shirt and shorts to a padded coat or a floor-length robe."""
    is_woman = bodies["male"] < 0
    ease = rng.sample_log_uniform(0.004, 0.028)  # the gap between garment and body
    is_warm = ease > 0.008
    has_skirt = is_woman & rng.sample_bernoulli(0.2)
    is_long = has_skirt | rng.sample_bernoulli(0.06) | (is_warm & rng.sample_bernoulli(0.1))
    has_trousers = ~has_skirt & (is_warm | rng.sample_bernoulli(0.8))
    return {
        "clothing_jitter": JITTER_STD * rng.sample_normal(1, (CLOTHED_ELLIPSOID_COUNT, 6)),
        "ease": ease,
        "drape": (rng.sample_uniform(0.1, 1.0) + 15 * ease).clamp_max(1.15),
        "billow": 0.005 * rng.sample_normal() - 0.1 * ease,
        "hem": rng.sample_uniform(-0.05, 0.09),  # of the top, below the hip joints
        "hem_ease": ease * rng.sample_uniform(0.0, 1.1) + rng.sample_uniform(0, 0.006),
        "sleeve": ease * rng.sample_uniform(0.4, 0.9),
        "cuff": (is_warm | rng.sample_bernoulli(0.4)) * rng.sample_uniform(0.4, 1.1),
        "collar": is_warm * rng.sample_uniform(0, 1).square() * 0.02,
        "hood": (is_warm & rng.sample_bernoulli(0.15)) * rng.sample_uniform(0.02, 0.042),
        "skirt": is_long * rng.sample_uniform(0.5, 1.95),  # 1 reaches the knees, and 2 the ankles
        "flare": rng.sample_uniform(0.0, 0.03),
        "trousers": rng.sample_uniform(0.001, 0.012),
        "trouser_leg": has_trousers * rng.sample_uniform(0.022, 0.046),  # radius at the ankle
        "shoe": rng.sample_uniform(0.014, 0.022),
        "heel": (is_woman & rng.sample_bernoulli(0.25)) * rng.sample_uniform(0.0, 0.3),
        "hat": rng.sample_bernoulli(0.06) * rng.sample_uniform(0.004, 0.016),
        "brim": rng.sample_uniform(0.0, 0.045),
    }


def sample_accessories(rng: ParameterSampler) -> Traits:
    """Sample bags, and arm poses that suppress the swing."""
    kind = rng.sample_uniform(0, 1)
    is_left = rng.sample_bernoulli(0.5)
    hand = torch.cat([is_left, ~is_left], dim=1)
    in_hand, on_strap = kind < 0.07, (kind > 0.07) & (kind < 0.14)
    is_holding = hand & (rng.sample_bernoulli(0.04) | (on_strap & rng.sample_bernoulli(0.5)))
    return {
        "backpack": (kind > 0.92) * rng.sample_uniform(0.03, 0.065),
        "backpack_drop": rng.sample_uniform(0.0, 0.08),
        "bag": (in_hand | on_strap) * rng.sample_uniform(0.045, 0.1),
        "bag_shape": rng.sample_uniform(0.7, 1.4),
        "bag_in_hand": in_hand.float(),
        "bag_side": hand.float(),
        "bag_offset": 0.05
        * rng.sample_normal(3).movedim(1, 3)
        * torch.tensor([1, 0, 1], device="cpu"),
        "raised_arm": is_holding * rng.sample_uniform(0.8, 2.0),
        "still_arm": (is_holding | (hand & in_hand) | rng.sample_bernoulli(0.04))
        * rng.sample_uniform(0.5, 1.0),
    }


def sample_unused_accessories(rng: ParameterSampler) -> Traits:
    """Sample accessory parameters, with both bags absent and both arms swinging freely."""
    accessories = sample_accessories(rng)
    names = ("backpack", "bag", "raised_arm", "still_arm")
    return accessories | {name: 0 * accessories[name] for name in names}


def add_coat(traits: Traits, thickness: Tensor | float) -> Traits:
    return traits | {name: traits[name] + thickness for name in ("ease", "hem_ease", "sleeve")}
