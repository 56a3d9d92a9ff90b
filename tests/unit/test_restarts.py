"""A restarted job resumes its own run, and nobody else's."""

import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.parallel.exchange import ONE_RANK
from mindone_opensora.parallel.supervision.messages import CONTACT_VARIABLE, Contact
from mindone_opensora.training import checkpoint, resume
from mindone_opensora.weights import run


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the folder from which that attempt of that job resumes."""
    monkeypatch.setattr(checkpoint, "newest_whole", lambda folder, _: (folder.name, []))

    def find(job, attempt, option=None):
        limits = {"stuck_after": 60, "host_timeout": 600}
        contact = Contact(address="127.0.0.1", port=1, node_id="a", job=job, attempt=attempt, **limits)
        monkeypatch.setenv(CONTACT_VARIABLE, contact.model_dump_json())
        return resume.find_start(option, tmp_path / "out", ONE_RANK)

    (tmp_path / "out").mkdir()
    return find


def save(folder):
    run.checkpoint_path(folder, 1).mkdir(parents=True)


@pytest.mark.parametrize("source", [None, "earlier"])
def test_it_follows_its_command_until_it_has_saved(start, tmp_path, source):
    save(tmp_path / "earlier")
    option = source and str(tmp_path / source)
    assert [start("ours", 0, option), start("ours", 1, option)] == [source, source]
    save(tmp_path / "out")
    assert start("ours", 2, option) == "out"


def test_a_run_that_was_there_before_is_refused_in_every_attempt(start, tmp_path):
    save(tmp_path / "out")
    for attempt in range(3):
        with pytest.raises(UserError, match="holds a run already"):
            start("ours", attempt)


@pytest.mark.parametrize("other", ["theirs", ""])
def test_so_is_one_that_took_the_folder_between_two_attempts(start, tmp_path, other):
    start("ours", 0)
    start(other, 0)
    save(tmp_path / "out")
    with pytest.raises(UserError, match="holds a run already"):
        start("ours", 1)


def test_an_error_that_may_pass_stays_so_among_the_ranks():
    error = UserError("The storage is away.")
    error.may_pass = True
    with pytest.raises(UserError) as shared, ONE_RANK.fail_together():
        raise error
    assert shared.value is not error and shared.value.may_pass
