import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from gaittorch import EmbeddingRecognizer, align
from gaittorch.features.extraction import Aligner, FeatureExtractor
from gaittorch.models.gait_fusion.network import FeatureMapEncoder, get_feature_maps
from gaittorch.nn import GaitNet
from tests.helpers import clean_walk, seeded

SIZE = (32, 22)


@pytest.fixture(scope="module")
def sequences():
    return [clean_walk(period, frames=frames) for period, frames in ((24, 60), (18, 45))]


@pytest.mark.parametrize("padding", [255.0, torch.nan])
def test_padded_batch_embeddings_match_template_embeddings(
    small_weights, sequences, padding, device
):
    net, aligned = GaitNet(small_weights).to(device), [align(w, size=SIZE) for w in sequences]
    gei = aligned[0].mean(0)
    templates = FeatureExtractor(Aligner(True, SIZE, device), FeatureMapEncoder()).extract_batch(
        [*sequences, gei], ""
    )
    samples = [x.to(device) for x in (*aligned, gei[None])]
    padded, lengths = pad_sequence(samples, True, padding).requires_grad_(), [*map(len, samples)]
    actual = net(padded, lengths)
    torch.testing.assert_close(actual, net.network(get_feature_maps(templates)), atol=1e-3, rtol=0)
    assert (actual[0] - actual[1]).abs().max() > 0.01
    torch.testing.assert_close(net(torch.cat(samples)[None], lengths), actual)
    actual[..., 0].sum().backward()
    assert padded.grad.isfinite().all()
    assert padded.grad[1, : lengths[1]].any()
    assert not padded.grad[1, lengths[1] :].any()
    assert all(weight.grad.any() for weight in net.parameters())


def test_gradcheck(small_weights):
    net = GaitNet(small_weights).double()
    sequences = torch.rand(2, 5, 16, 11, generator=seeded(), dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: net(x, [5, 4]), sequences, fast_mode=True)


def test_bfloat16_output_is_close_and_follows_input_dtype(small_weights, sequences):
    net, sequence = GaitNet(small_weights), align(sequences[0], size=SIZE)[None].cpu()
    expected = net(sequence)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(net(sequence), expected, atol=0.05, rtol=0)
    actual = net.bfloat16()(sequence.bfloat16())
    torch.testing.assert_close(actual, expected.bfloat16(), atol=0.05, rtol=0)


def test_gaitnet_works_in_embedding_recognizer(small_weights, sequences):
    model = EmbeddingRecognizer(GaitNet(small_weights), size=SIZE).fit(sequences, ["slow", "fast"])
    assert list(model.predict(sequences[::-1])) == ["fast", "slow"]
