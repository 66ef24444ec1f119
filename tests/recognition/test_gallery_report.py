import stat

import pytest
import torch

from gaittorch import (
    GEI,
    EmbeddingRecognizer,
    GaitError,
    evaluate_scores,
    write_gallery_report,
    write_report,
)
from gaittorch.recognition import gallery_report
from gaittorch.recognition.gallery_report import (
    UNLIKE_GALLERY,
    UNLIKE_SUBJECT,
    find_suspect_templates,
)
from tests.evaluation.test_report import MARKUP, Page
from tests.gallery.helpers import steady_people
from tests.helpers import Entropy, clean_walk


def test_each_kind_of_suspect_sequence_is_marked_and_no_other(walkers):
    model = GEI(size=(64, 44))
    geis = [model.template(walk).geis.mean(0) for walk in walkers.gallery + walkers.probes]
    names = walkers.labels + walkers.truth
    assert find_suspect_templates(model.fit(geis, names).gallery_.store) == {}
    areas, box = torch.stack(geis).sum((1, 2)), torch.zeros(64, 44)
    box[:, 4:40] = 1
    odd = [box, model.template(clean_walk(view=0)).geis[0], geis[areas.argmax()]]
    store = model.fit(geis + odd, [*names, "p0", "p1", names[areas.argmin()]]).gallery_.store
    found = find_suspect_templates(store)
    assert sorted(found) == [18, 19, 20]
    assert "plain shape" in found[18]
    assert (found[19], found[20]) == (UNLIKE_GALLERY, UNLIKE_SUBJECT)


def test_page_needs_no_method_marks_duplicates_and_keeps_names_as_text(path, tmp_path):
    geis, names = steady_people(12, 4)
    names[:2] = [MARKUP] * 2
    EmbeddingRecognizer(Entropy()).fit(geis, names).save(path)
    written = write_gallery_report(path, tmp_path / "page")
    assert [stat.S_IMODE(x.stat().st_mode) for x in (written.parent, written)] == [0o700, 0o600]
    page = Page(written)
    assert {MARKUP, "Duplicate subjects", f"This subject looks like {MARKUP}."} <= set(page.texts)
    assert [source[:10] for source in page.sources] == ["data:image"] * (48 + 2)


def test_large_gallery_figures_marked_first_and_names_everyone(path, tmp_path, monkeypatch):
    geis, names = steady_people(12, 3)
    geis[-1] = geis[-1].flip(0)
    GEI().fit(geis, names).save(path)
    monkeypatch.setattr(gallery_report, "MAX_THUMBNAILS", 1)
    written = write_gallery_report(path, tmp_path / "page")
    page = Page(written)
    assert len(page.sources) == written.read_text("utf-8").count('<figure class="suspect">') == 1
    assert set(names) <= set(page.texts)
    assert any("Only 1 of the 36 sequences" in text for text in page.texts)

    write_gallery_report(path, written.parent)
    with pytest.raises(GaitError, match="not from a report of this kind"):
        write_report(evaluate_scores(torch.eye(2), "ab", "ab"), written.parent)
