import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from benchmarks.baselines.vimgr import compute_classifier_distances, count_votes
from benchmarks.simulated_gpu import simulate_gpu
from gaittorch.models.vimgr import ensemble as ensemble_module
from gaittorch.models.vimgr.ensemble import SubspaceEnsemble, SubspacePool
from gaittorch.models.vimgr.subspace import draw_subspaces
from gaittorch.models.vimgr.voting import VoteCounts
from tests.chunking import set_chunk_bytes, spy_on
from tests.helpers import seeded

CYCLE_COUNTS = [1, 3, 2, 1, 1]
PROBE_INDICES = torch.arange(5).repeat_interleave(torch.tensor(CYCLE_COUNTS))


def make_problem(sizes, rows=7, columns=12):
    generator, classes = seeded(), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    means, gallery, probes = (
        torch.randn(count, rows, columns, generator=generator, dtype=torch.float64)
        for count in (len(sizes), len(classes), len(PROBE_INDICES))
    )
    return gallery + means[classes], classes, 2 * probes + means[PROBE_INDICES % len(sizes)]


def fit_ensemble(gallery, classes, device, **options):
    settings = {"n_subspaces": 25, "subspace_dim": 4, "n_directions": None, "ridge": 1e-2} | options
    arguments = gallery.to(device), classes.to(device), int(classes.max()) + 1, gallery.shape[1]
    return SubspaceEnsemble(seed=0, **settings).fit(*arguments)


@pytest.mark.parametrize("tiny_chunks", [False, True])
@pytest.mark.parametrize(
    ("sizes", "n_directions"),
    [([3, 1, 5, 2], None), ([2] * 12, None), ([2] * 12, 3), ([1] * 5, None), ([2, 2], 99)],
    ids=["C-1", "all kept", "fewer", "one sample per class", "more than rows"],
)
def test_votes_and_distances_match_the_baseline(
    device, monkeypatch, sizes, n_directions, tiny_chunks
):
    if tiny_chunks:
        set_chunk_bytes(monkeypatch, 1)
        monkeypatch.setattr("gaittorch.models.vimgr.voting.MIN_BLOCK_PROBES", 2)
    gallery, classes, probes = make_problem(sizes)
    ensemble = fit_ensemble(gallery, classes, device, n_directions=n_directions)
    _, [votes], [total] = ensemble.vote(
        probes.to(device), PROBE_INDICES.to(device), len(CYCLE_COUNTS)
    )
    expected = compute_classifier_distances(
        gallery.numpy(),
        classes.numpy(),
        [cycles.numpy() for cycles in probes.split(CYCLE_COUNTS)],
        ensemble.members.cpu().numpy(),
        n_directions=n_directions,
    )
    np.testing.assert_array_equal(votes.cpu(), count_votes(expected))
    np.testing.assert_allclose(total.cpu(), expected.sum(0), rtol=1e-8)


@pytest.mark.parametrize("process_count", [1, 3])
@pytest.mark.parametrize(("batch_size", "element_count"), [(1000, 2**22), (4, 50)])
def test_streamed_votes_match_an_ensemble_of_each_size(
    device, monkeypatch, batch_size, element_count, process_count
):
    monkeypatch.setattr("gaittorch.models.vimgr.ensemble.STREAM_BATCH_SIZE", batch_size)
    monkeypatch.setattr("gaittorch.models.vimgr.ensemble.MAX_VOTE_ELEMENTS", element_count)
    gallery, classes, probes = make_problem([3, 1, 5, 2])
    query, sizes = (probes.to(device), PROBE_INDICES.to(device), 5), [1, 2, 9, 10, 31]
    pool = SubspacePool(n_directions=None, ridge=1e-2).fit(
        gallery.to(device), classes.to(device), 4, 7
    )
    streams = [
        pool.stream_votes(*query, subspace_dim=4, seed=0, sizes=sizes, share=(rank, process_count))
        for rank in range(process_count)
    ]
    scores = [
        VoteCounts(
            parts[0].sizes, sum(p.votes for p in parts), sum(p.distances for p in parts)
        ).compute_scores()
        for parts in zip(*streams, strict=True)
    ]
    expected = [fit_ensemble(gallery, classes, device, n_subspaces=size)(*query) for size in sizes]
    torch.testing.assert_close(torch.cat(scores), torch.stack(expected))


def test_single_column_classifier_matches_scikit_learn_lda(device):
    gallery, classes, probes = make_problem([9, 14, 11], columns=1)
    ensemble = fit_ensemble(gallery, classes, device, n_subspaces=1, ridge=0)
    _, _, [distance] = ensemble.vote(probes.to(device), torch.arange(8, device=device), 8)
    lda = LinearDiscriminantAnalysis(solver="eigen").fit(gallery[..., 0].numpy(), classes.numpy())
    differences = lda.transform(probes[..., 0].numpy())[:, None] - lda.transform(lda.means_)
    np.testing.assert_allclose(distance.cpu(), np.linalg.norm(differences, axis=2), rtol=1e-8)


def test_ranking_is_by_votes_then_by_distance(device):
    gallery, classes, probes = make_problem([2] * 30)
    ensemble, query = (
        fit_ensemble(gallery, classes, device),
        (probes.to(device), PROBE_INDICES.to(device), 5),
    )
    votes, distance = (x[0].cpu().numpy() for x in ensemble.vote(*query)[1:])
    scores = ensemble(*query).cpu().numpy()
    np.testing.assert_array_equal(np.argsort(-scores), np.lexsort((distance, -votes)))
    assert (votes.sum(1) == 25).all()
    assert 0 < scores.min() <= scores.max() <= 1


def test_identical_samples_give_finite_scores(device):
    gallery = torch.ones(4, 7, 12)
    ensemble = fit_ensemble(gallery, torch.tensor([0, 0, 1, 1]), device)
    probes = torch.stack([gallery[0], 0 * gallery[0]]).to(device)
    assert ensemble(probes, torch.arange(2, device=device), 2).isfinite().all()


def test_subspaces_are_uniform_draws_without_replacement():
    subspaces = draw_subspaces(2000, 16, 100, 150, seeded())
    assert all(len(set(subspace)) == 16 for subspace in subspaces.tolist())
    counts = np.bincount(subspaces.ravel())
    assert len(counts) == 100
    assert stats.chisquare(counts).pvalue > 0.01


def test_consecutive_draws_equal_one_large_draw():
    generator = seeded(3)
    draws = [draw_subspaces(count, 16, 100, 150, generator) for count in (7, 493)]
    assert torch.equal(draw_subspaces(500, 16, 100, 150, seeded(3)), torch.cat(draws))


def test_one_more_eigenvector_changes_few_subspaces():
    before, after = (draw_subspaces(500, 16, pool, 150, seeded()) for pool in (100, 101))
    assert 0 < (before != after).any(1).double().mean() < 0.25


@pytest.mark.parametrize("chunk_bytes", [1, 2**25])
@pytest.mark.parametrize("decades", [0, 5])  # 5 gives classifiers of several widths
@pytest.mark.parametrize("n_directions", [None, 24])
def test_small_query_from_cached_norms_matches_a_large_query(
    device, monkeypatch, chunk_bytes, decades, n_directions
):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    gallery, classes, probes = make_problem([2] * 40, rows=32)
    gains = torch.logspace(0, -decades, 12)
    ensemble = fit_ensemble(gallery * gains, classes, device, n_directions=n_directions)
    assert (len(ensemble.widths.unique()) > 1) == (decades > 0)
    probes, probe_indices = (probes * gains).to(device), PROBE_INDICES.to(device)
    expected = ensemble.vote(probes, probe_indices, 5)
    for index in range(5):
        cycles = probes[probe_indices == index]
        counts = ensemble.vote(cycles, probe_indices.new_zeros(len(cycles)), 1)
        assert torch.equal(counts.votes[0, 0], expected.votes[0, index])
        torch.testing.assert_close(counts.distances[0, 0], expected.distances[0, index])


def test_small_query_on_simulated_gpu_matches_the_cpu(monkeypatch):
    set_chunk_bytes(monkeypatch, 2**18)
    spy = spy_on(monkeypatch, ensemble_module, "compute_centroid_norms")
    gallery, classes, probes = make_problem([2] * 40, rows=32)

    def compute_scores(device):
        query = probes[:2].to(device), torch.arange(2, device=device), 2
        return fit_ensemble(gallery, classes, device)(*query)

    with simulate_gpu() as gpu:
        scores = compute_scores(gpu)
    assert spy.call_count == 1
    torch.testing.assert_close(scores, compute_scores("cpu"))


def test_centroid_norms_are_cached_until_the_fitted_state_changes(monkeypatch):
    spy = spy_on(monkeypatch, ensemble_module, "compute_centroid_norms")
    gallery, classes, probes = make_problem([2] * 20, rows=16)
    query = probes[:1], PROBE_INDICES[:1], 1
    first, second = (fit_ensemble(x, classes, "cpu") for x in (gallery, gallery.flip(0) ** 3))
    assert spy.call_count == 0
    first_scores, second_scores = first(*query), second(*query)
    assert torch.equal(first(*query), first_scores)
    assert spy.call_count == 2
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(*query), second_scores)
    assert torch.equal(second.fit(gallery, classes, 20, 16)(*query), first_scores)
    float_scores = second.float()(probes[:1].float(), *query[1:])
    torch.testing.assert_close(float_scores, first_scores, atol=1e-5, rtol=0)
    assert spy.call_count == 5
