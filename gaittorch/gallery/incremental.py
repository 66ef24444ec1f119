"""Add a few samples to a large gallery without refitting it."""

from gaittorch.gallery.calibration import Trials, find_duplicates, get_duplicate_log_odds
from gaittorch.gallery.decision import SHORTLIST_LENGTH, ScoreNormalizer
from gaittorch.gallery.gallery import Gallery
from gaittorch.gallery.store import LabeledTemplates

# In a smaller view, a refit is quick and each subject still changes what the method learns.
MIN_INCREMENTAL_SUBJECTS = 1000
MAX_UNFITTED_FRACTION = 0.05  # of the samples that the method was fitted on


def add_templates(gallery: Gallery, added: LabeledTemplates) -> Gallery:
    """Return a gallery that also has `added`. The given gallery must not be used again."""
    if gallery.normalizer is None or not _is_small_addition(gallery, added):
        return gallery.refit(gallery.store.concatenate(added))
    _record_duplicates(gallery, gallery.normalizer, added)
    return gallery if gallery.add(added) else gallery.refit(gallery.store)


def _is_small_addition(gallery: Gallery, added: LabeledTemplates) -> bool:
    store, unfitted_count = gallery.store, gallery.unfitted_sample_count
    sizes = dict(zip(store.views.names, store.view_sizes, strict=True))
    if min(sizes.get(view, 0) for view in added.views.names) < MIN_INCREMENTAL_SUBJECTS:
        return False
    return unfitted_count + len(added) <= MAX_UNFITTED_FRACTION * (len(store) - unfitted_count)


def _record_duplicates(
    gallery: Gallery, normalizer: ScoreNormalizer, added: LabeledTemplates
) -> None:
    """Before they are added, the new samples are impostor trials like those of calibration."""
    enrolled = gallery.store.subjects.names
    labels, pairs = [*enrolled, *added.subjects.names], normalizer.duplicate_subjects
    shortlist = gallery.make_shortlist(added.templates, SHORTLIST_LENGTH)
    trials = Trials(len(enrolled) + added.subjects.codes, shortlist)
    for old, new in find_duplicates(normalizer, trials, get_duplicate_log_odds(len(labels))):
        pair = labels[old], labels[new]
        if pair[0] != pair[1] and pair not in pairs and pair[::-1] not in pairs:
            pairs.append(pair)
