import pytest
import torch

from gaittorch import GEI, GaborBands
from gaittorch.gallery.store import LabeledTemplates
from gaittorch.models.registry import METHODS, make_model
from tests.gallery.helpers import SIZE, people


@pytest.mark.parametrize("method", METHODS)
def test_every_tensor_of_every_template_is_kept(method, walkers, device):
    model = make_model(method, size=SIZE, device=device)
    templates = [model.template(walk) for walk in walkers.gallery[:4]]
    store = model.fit(templates, "baab", [9, 9, 0, 0]).gallery_.store
    assert [store.subjects.names[code] for code in store.subjects.codes] == list("baab")
    assert [store.views.names[code] for code in store.views.codes] == [9, 9, 0, 0]
    for name in templates[0].tensors:
        for kept, template in zip(store.templates.split(name), templates, strict=True):
            assert torch.equal(kept, template.tensors[name])


@pytest.mark.parametrize(
    "container",
    [
        lambda geis: geis,
        lambda geis: geis.numpy(),
        list,
        lambda geis: list(map(GEI(device="cpu").template, geis)),
    ],
)
@pytest.mark.parametrize("white", [1.0, 255])
def test_caller_may_change_their_arrays_after_fit(container, white):
    geis, labels = people(3, 2)
    geis = geis.mul(white).to(torch.tensor(white).dtype if white == 1 else torch.uint8)
    before = geis / white
    model = GEI(device="cpu").fit(container(geis), labels)
    geis.zero_()
    assert torch.equal(model.gallery_.store.templates.geis, before)


def test_8_bit_geis_stay_in_8_bits_beside_sequences_and_floats(walkers, device):
    geis, _ = people(3, 1)
    levels, extractor = geis.mul(255).byte(), GaborBands(size=SIZE, device=device).extractor
    samples = [levels[0], walkers.gallery[0], geis[1], levels[2], walkers.gallery[2]]
    store = LabeledTemplates.from_samples(extractor, samples, "abcde", None, "gallery")
    assert store.templates.tables["geis8"].values.nbytes == levels[::2].nbytes
    templates = [extractor.extract_template(sample, "") for sample in samples]
    order = torch.tensor([4, 0, 3, 2])
    turned = torch.tensor([True, True, False, False])
    some = store.take(order).templates.mirror(turned)
    expected = [
        templates[n].geis.flip(2) if t else templates[n].geis
        for n, t in zip(order, turned, strict=True)
    ]
    for batch in (some, some.compact()):
        torch.testing.assert_close(batch.geis, torch.cat(expected))
        torch.testing.assert_close(batch["poses"], templates[4].tensors["poses"].flip(-1))
        assert batch.owner.bincount().tolist() == list(map(len, expected))


def test_joining_and_removing_give_what_one_enrollment_would():
    (geis, _), extractor = people(6, 1), GEI(device="cpu").extractor
    labels, views = list("cabbda"), [90, 0, 0, 90, 45, 0]
    first, second = (
        LabeledTemplates.from_samples(extractor, geis[p], labels[p], views[p], "")
        for p in (slice(3), slice(3, 6))
    )
    left = first.concatenate(second).remove_subjects(["d", "a"])
    expected = LabeledTemplates.from_samples(extractor, geis[[0, 2, 3]], "cbb", [90, 0, 90], "")
    assert torch.equal(left.templates.tables["geis"].values, expected.templates.geis)
    for found, wanted in ((left.subjects, expected.subjects), (left.views, expected.views)):
        assert (found.names, found.codes.tolist()) == (wanted.names, wanted.codes.tolist())
    assert left.view_sizes == [1, 2]
