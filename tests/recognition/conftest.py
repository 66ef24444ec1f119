import pytest

from tests.gallery.helpers import write_people


@pytest.fixture(scope="session")
def crowd(tmp_path_factory):
    """Twelve subjects, each with the GEIs `walk0` to `walk2`."""
    return write_people(tmp_path_factory.mktemp("crowd"), 12, 3)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models/m.gait"
