"""`prune` on disk. tests/serving/test_server.py has it under a running server."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trt_attn
from tests.compatibility.release import unpack
from tests.deployment.test_shared_files import content
from tests.formats.edits import edit_json
from trt_attn import staging
from trt_attn.formats import repository

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def five_versions(tmp_path_factory):
    """A release wrote version 1. Versions 3 and 4 have no pipeline of their own."""
    released = unpack(tmp_path_factory.mktemp("released"))
    folder = released / "repository"
    for options in ({}, {"transformer_only": True}, {}, {"pipeline": released / "bundle/pipeline"}):
        trt_attn.deploy(released / "bundle", folder, **options)
    for version in "34":  # as a release wrote --transformer-only
        shutil.rmtree(folder / "text_to_image" / version)
        file = folder / "transformer" / version / "deployment.json"
        edit_json(file, lambda record: record.update(pipeline=None, text_to_image=2))
    for wheel in folder.glob("*.whl"):
        wheel.unlink()
    return folder


def versions_of(folder):
    """The content of all that each version needs."""
    return {
        version: [content(folder / model / str(number)) for model, number in needed.items()]
        for version in repository.stored_versions(folder)
        for needed in [repository.model_versions(folder, version)]
    }


@given(served=st.integers(1, 5), keep=st.integers(1, 6), loaded=st.integers(1, 5))
def test_it_keeps_whole_the_newest_the_served_the_one_before_and_the_loaded(
    five_versions, tmp_path_factory, served, keep, loaded
):
    folder = shutil.copytree(five_versions, tmp_path_factory.mktemp("prune") / "repository")
    trt_attn.rollback(folder, to=served)
    before = versions_of(folder)
    with staging.in_use(folder / "transformer" / str(loaded)):
        deleted = trt_attn.prune(folder, keep=keep)
    kept = {version for version in before if version > 5 - keep or version in (served, served - 1, loaded)}
    assert deleted == sorted(before.keys() - kept)
    assert versions_of(folder) == {version: before[version] for version in kept}
    needed = {repository.model_versions(folder, version).get("text_to_image") for version in kept} - {None}
    assert repository.versions(folder / "text_to_image") == sorted(needed)
    assert repository.next_version(folder) == 6 and list(folder.parent.iterdir()) == [folder]
    if served > 1:
        assert trt_attn.rollback(folder) == served - 1


def test_one_that_is_killed_leaves_whole_versions_and_the_next_finishes(five_versions, tmp_path, monkeypatch):
    folder = shutil.copytree(five_versions, tmp_path / "first/repository")
    before, states, rename = versions_of(folder), [], Path.rename

    def keeping_state(source, target):
        rename(source, target)
        states.append(shutil.copytree(folder.parent, tmp_path / f"state {len(states)}") / folder.name)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", keeping_state)
        assert trt_attn.prune(folder, keep=1) == [1, 2, 3]
    assert len(states) > 3
    for state in states:
        assert all(files == before[version] for version, files in versions_of(state).items())
        trt_attn.prune(state, keep=1)
        assert content(state.parent) == content(folder.parent)
