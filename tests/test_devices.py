"""Test the public API on a simulated GPU, which raises an error where CUDA would."""

from collections import Counter
from functools import partial

import pytest
import torch

import gaittorch
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch import GaitError, nn
from gaittorch.models import registry
from gaittorch.models.vimgr.ensemble import SubspacePool
from gaittorch.ops import backends
from gaittorch.training import segmenter
from gaittorch.transforms.samples import as_tensors
from tests.clips import save_video, scene, walker
from tests.helpers import Entropy, seeded

SIZE = (32, 22)
SETTINGS = {"vimgr": {"n_subspaces": 8, "subspace_dim": 4}, "iospm": {"n_clusters": 6, "blur": 8}}
METHODS = {name: partial(kind, **SETTINGS.get(name, {})) for name, kind in registry.METHODS.items()}
METHODS["iospm-dense"] = partial(gaittorch.IOSPM, dense=True, blur=8)
METHODS["custom"] = partial(gaittorch.EmbeddingRecognizer, Entropy(4))
FAST_METHODS = ["iospm-dense" if name == "iospm" else name for name in registry.METHODS]
FEATURES = torch.randn(12, 40, 10, generator=seeded())
LABELS = torch.arange(12) % 4
MASKS = torch.rand(2, 3, 8, 10, generator=seeded())
LAYERS = {
    "energy": lambda x: nn.GaitEnergy()(x, [3, 2]),
    "network": lambda x: nn.GaitNet().to(x.device)(x, [3, 2])[..., :3],
    "blur": lambda x: nn.MultiscaleBlur((20, 60), learnable=True).to(x.device)(x[:, 0]),
    "flow": lambda x: nn.PseudoMotion(blur=1)(x, torch.tensor([3, 2], device=x.device)),
    "oriented": lambda x: nn.OrientedMotion(blur=1)(x.flatten(0, 1)[None], torch.tensor([4, 2])),
    "loss": lambda x: nn.TransportLoss(blur=2)(x, x.flip(3)),
    "head": lambda x: nn.WRSL(6, 3).fit(x.flatten(0, 1), "abcabc")(x[:, 0] + 0.1),
}


def assert_matches_cpu(run_job, device_type="cuda", atol=1e-3):
    """Check that `run_job(device)` returns a tensor on that device, equal to the CPU's result."""
    with simulate_gpu(device_type) as gpu:
        actual = run_job(gpu)
        assert actual.device == gpu
    torch.testing.assert_close(actual, run_job(torch.device("cpu")), atol=atol, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_fit_match_save_and_load_match_cpu(walkers, method, tmp_path):
    def run_job(device):
        model = METHODS[method](size=SIZE, device=device)
        model.fit(walkers.gallery[:8], walkers.labels[:8], views=[0] * 4 + [90] * 4)
        model.save(tmp_path / f"{device.type}.gait")
        custom_model = METHODS[method](size=SIZE, device=device) if method == "custom" else None
        loaded = gaittorch.load(
            tmp_path / f"{device.type}.gait", method=custom_model, device=device
        )
        probes = [walkers.probes[0], walkers.probes[3].flip(2).to(device)]
        assert loaded.predict(probes) == model.predict(probes)
        return loaded.match(probes).scores

    assert_matches_cpu(run_job)


@pytest.mark.slow
@pytest.mark.parametrize("method", FAST_METHODS)
def test_calibration_matches_cpu(walkers, method):
    sequences, settings = walkers.gallery, {"size": SIZE}
    if method == "iospm-dense":  # each refit recomputes the flow
        sequences = [sequence[:32] for sequence in sequences]
        settings = {"size": (16, 12), "blur": 24, "steps": (32, 32, 8)}

    def run_job(device):
        model = METHODS[method](**settings, device=device).fit(sequences, walkers.labels)
        # Thresholds are close to 1, so their logits are compared.
        scores = [threshold.score for threshold in gaittorch.calibrate(model)]
        return torch.tensor(scores, dtype=torch.float64, device=device).logit()

    assert_matches_cpu(run_job, atol=4e-3)


@pytest.mark.parametrize("method", FAST_METHODS)
def test_tf32_does_not_change_scores(walkers, method, allow_tf32):
    def run_job(device):
        model = METHODS[method](size=SIZE, device=device).fit(walkers.gallery[:6], "aabbcc")
        if method == "iospm-dense":  # its flow then runs in float64, to another tolerance
            return model.distances(walkers.probes[:2])[..., 0]
        return model.decision_function(walkers.probes[:2])

    allow_tf32()
    assert_matches_cpu(run_job, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fusion", "bands", "custom"])
def test_incremental_enrollment_matches_cpu(tree, method, tmp_path):
    *enrolled_subjects, new_subject = sorted(path.name for path in tree.glob("person*"))
    probe = next((tree / new_subject).glob("gallery*view090"))

    def run_job(device):
        path, model = tmp_path / f"{device.type}.gait", METHODS[method](size=SIZE, device=device)
        options = {"gallery": "gallery*view090", "device": device}
        custom_model = model if method == "custom" else None
        gaittorch.enroll(tree, path, method=model, subjects=enrolled_subjects, **options)
        gaittorch.enroll(
            tree, path, method=custom_model, subjects=[new_subject], add=True, **options
        )
        [result] = gaittorch.identify(path, probe, method=custom_model, device=device)
        assert result.candidates[0].subject == new_subject
        return torch.tensor([score for _, score in result.candidates], device=device)

    assert_matches_cpu(run_job)


@pytest.mark.parametrize("input_type", ["sequences", "geis", "host templates"])
def test_sync_count_is_independent_of_sample_count(walkers, input_type):
    sequence = 255 * walkers.gallery[0].byte()
    template = gaittorch.GEI(size=SIZE, device="cpu").template(sequence)

    def count_syncs(count):
        counts = Counter()
        with simulate_gpu(record=lambda *event: counts.update([event])) as gpu:
            sample = {"sequences": sequence.to(gpu), "geis": template.geis[0].to(gpu)}.get(
                input_type, template
            )
            model = METHODS["vimgr"](size=SIZE, device=gpu)
            model.fit(iter([sample] * count), torch.arange(count) % 2).match(iter([sample] * count))
        # A blocking copy to the device also synchronizes.
        return {key: n for key, n in counts.items() if key[0] == "read" or key[1] == "_to_copy"}

    count_syncs(4)  # fills the caches
    assert count_syncs(4) == count_syncs(6)


@pytest.mark.parametrize("chunk_bytes", [2**30, 2**17, 1])
def test_part_labels_are_binarized_from_a_reused_buffer(walkers, monkeypatch, chunk_bytes):
    monkeypatch.setattr(backends, "CUDA_CHUNK_BYTES", 4 * chunk_bytes)
    masks = gaittorch.align(walkers.gallery[0], size=(64, 44))[:24] > 0.5
    labels = masks * (torch.arange(64, dtype=torch.uint8)[:, None] // 16 + 1)
    sequences = [labels, 255 * masks.flip(0).byte(), labels.flip(2)]
    with simulate_gpu() as gpu:
        array = torch.empty_like(labels, device=gpu)
        samples = (("sequence", array.copy_(sequence)) for sequence in sequences)
        actual = [sequence.cpu() for _, sequence in as_tensors(samples)]
    assert torch.equal(
        torch.stack(actual), 255 * torch.stack([masks, masks.flip(0), masks.flip(2)])
    )


def test_batched_vote_of_unequal_ranks_matches_cpu():
    features = FEATURES.double() * torch.logspace(0, -5, 10)

    def run_job(device):
        head = nn.WRSL(20, 5).fit(features.to(device), LABELS)
        assert len(head.widths.unique()) > 1
        probes = features.to(device) + 1
        return torch.cat([head.hard_vote(probes), head.hard_vote(probes[:1])])

    assert_matches_cpu(run_job, atol=1e-10)


def test_empty_classifier_shard_casts_no_vote():
    with simulate_gpu() as gpu:
        features, probe_indices = FEATURES.to(gpu), torch.arange(12, device=gpu)
        pool = SubspacePool(n_directions=40, ridge=0.01).fit(features, LABELS.to(gpu), 4, 40)
        options = {"subspace_dim": 3, "seed": 0, "sizes": [1]}
        results = [
            next(pool.stream_votes(features, probe_indices, 12, **options, share=(i, 2)))
            for i in (0, 1)
        ]
        assert [int(stream_votes.votes.sum()) for stream_votes in results] == [12, 0]


def test_sweep_matches_cpu(walkers):
    data = walkers.gallery, walkers.labels, walkers.probes, walkers.truth
    options = {"n_subspaces": [2, 5], "subspace_dim": 4, "repeats": 2, "size": (64, 44)}
    assert_matches_cpu(
        lambda device: gaittorch.sweep(*data, **options, device=device).rank1.to(device)
    )


def test_embedding_metrics_match_cpu():
    def run_job(device):
        probes, gallery = FEATURES.to(device).split([4, 8])
        result = gaittorch.evaluate_embeddings(
            probes,
            gallery,
            probe_labels=LABELS[:4],
            gallery_labels=LABELS[4:].to(device),
            probe_views=[0, 0, 90, 90],
            gallery_views=[0] * 4 + [90] * 4,
        )
        return torch.tensor([result.eer, result.mean_ap, result.cross_view.mean], device=device)

    assert_matches_cpu(run_job)


@pytest.mark.slow
def test_segmentation_matches_cpu(tmp_path):
    path = save_video(tmp_path / "video.mp4", scene(walker(0))[0])

    def run_job(device):
        [tracklet] = gaittorch.read_video(path, device=device)
        assert tracklet.frames.device == device
        return tracklet.frames.float().mean(0) / 255

    assert_matches_cpu(run_job, atol=0.05)


def test_training_losses_match_cpu(tmp_path):
    options = {"people": 2, "held_out": 2, "width": 2, "steps": 3, "learning_rate": 0.01}

    def run_job(device):
        path = tmp_path / f"{device.type}.safetensors"
        result = gaittorch.train(path, **options, mixed_precision=False, device=device)
        return torch.tensor([row.loss for row in result.history[1:]], device=device)

    assert_matches_cpu(run_job)


def test_segmenter_training_losses_match_cpu(monkeypatch):
    monkeypatch.setattr(segmenter, "has_fast_bfloat16", lambda device: False)

    def run_job(device):
        losses = {}
        segmenter.train_segmenter(
            2, subject_count=2, background_count=2, device=device, loss_callback=losses.__setitem__
        )
        return torch.tensor([losses[1], losses[2]], device=device)

    assert_matches_cpu(run_job)


def compute_gradient(layer, device):
    masks = MASKS.to(device, copy=True).requires_grad_()
    return torch.autograd.grad(LAYERS[layer](masks).square().sum(), masks)[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_gradient_matches_cpu(layer):
    assert_matches_cpu(partial(compute_gradient, layer))


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_without_float64_matches_cpu_or_raises(layer):
    if layer in ("loss", "head"):
        with simulate_gpu("mps") as gpu, pytest.raises(GaitError, match="needs float64"):
            compute_gradient(layer, gpu)
    else:
        assert_matches_cpu(partial(compute_gradient, layer), "mps")


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda x: x + torch.arange(3),
        lambda x: torch.cat([x, torch.zeros(1)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x[:2].numpy(),
        lambda x: torch.rand(3, generator=seeded(), device=x.device),
    ],
)
def test_simulated_gpu_rejects_what_cuda_rejects(invalid_call):
    invalid_call(torch.zeros(3))
    with simulate_gpu() as gpu, pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        invalid_call(torch.zeros(3, device=gpu))
