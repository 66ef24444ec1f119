import pytest
import torch
import torch.nn.functional as F

from gaittorch import align
from gaittorch.synthetic.crowd.body import Part
from gaittorch.synthetic.crowd.rendering import GROUND_MARGIN, render_sprites
from gaittorch.synthetic.dataset import write_dataset
from gaittorch.synthetic.person import Person, render_walk, sample_fixed_camera
from gaittorch.synthetic.sampling import ParameterSampler
from gaittorch.synthetic.video import Walker, render_frames, render_video
from tests.helpers import clean_walk, seeded


def test_sequence_is_determined_by_subject_and_seed():
    first = render_walk(Person(1, day=1), seed=1)
    assert torch.equal(first, render_walk(Person(1, day=1), seed=1))
    for subject, seed in ((Person(1, day=1), 2), (Person(1, day=2), 1), (Person(2, day=1), 1)):
        assert not torch.equal(first, render_walk(subject, seed=seed))


def test_opposite_view_is_mirrored_and_shifted_by_half_a_cycle():
    mirrored = align(clean_walk(24, view=270).flip(2))
    assert (mirrored[12:] - align(clean_walk(24, view=90))[:-12]).abs().mean() < 1e-4


@pytest.mark.parametrize("options", [{"bag": 0.08}, {"coat": 0.015}])
def test_bag_and_coat_enlarge_the_silhouette(options):
    plain, modified = clean_walk(), clean_walk(**options)
    # A coat holds the arms out, which moves the hands by less than a pixel.
    assert F.max_pool2d(modified.byte(), 3, 1, 1)[plain].all()
    assert modified.sum() > 1.05 * plain.sum()


def test_sprite_parts_are_ordered_and_feet_touch_the_ground():
    traits = Person().get_traits() | sample_fixed_camera(90, ParameterSampler(1, seeded()))
    [alphas], [parts] = render_sprites(traits, 8, 100)
    inside, rows = alphas > 0.5, torch.arange(alphas.shape[1])[:, None].expand_as(alphas)
    top_to_bottom = (Part.HEAD, Part.SLEEVES, Part.FOREARMS, Part.THIGHS, Part.SHINS, Part.SHOES)
    mean_rows = [float(rows[inside & (parts == part)].double().mean()) for part in top_to_bottom]
    assert mean_rows == sorted(mean_rows)
    lowest = (rows * inside).amax((1, 2)) + 1
    assert (lowest - (alphas.shape[1] - 100 * GROUND_MARGIN)).abs().max() <= 1


def test_stance_foot_does_not_slide_in_video():
    masks = torch.stack([mask for _, mask in render_frames([Walker(Person())], size=(100, 150))])
    soles = masks[:, 86:89].any(1)
    assert soles.sum(0).max() > 0.4 * Person().period  # stance lasts over half of a cycle


def test_video_file_is_deterministic(tmp_path):
    for name in "abc":
        render_video(tmp_path / f"{name}.mp4", [Walker(Person(), -1)], size=(120, 200), seconds=1.5)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_dataset_files_are_independent_of_worker_count(tmp_path):
    def read_files(worker_count):
        directory = tmp_path / str(worker_count)
        write_dataset(directory, people=1, views=(90,), workers=worker_count)
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.png")}

    expected = read_files(0)
    assert len(expected) == 5 * 64
    assert read_files(2) == expected
