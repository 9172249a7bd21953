"""`rollback` on disk. tests/serving/test_server.py has it under a running server."""

import errno
import shutil
from pathlib import Path

import pytest

import trt_attn
from tests.deployment.test_deploy import config_of, snapshot
from trt_attn import TrtAttnError
from trt_attn.formats import model_config, repository
from trt_attn.serving.rollout import Release

pytestmark = pytest.mark.slow


@pytest.fixture
def deploy(released):
    """Adds a version to the repository that the release wrote."""
    return lambda **options: trt_attn.deploy(released / "bundle", released / "repository", **options)


def served(folder):
    return tuple(Release.read(folder).sources.values())


def test_it_goes_back_to_what_was_served_and_deletes_nothing(deploy):
    folder = deploy(instances=2, max_steps=3)
    before = {path: time for path, time in snapshot(folder).items() if path.parent.name not in repository.MODELS}
    assert trt_attn.rollback(folder) == 1
    assert before.items() <= snapshot(folder).items() and len(snapshot(folder)) == len(before) + 2
    for config in (config_of(folder, model) for model in repository.MODELS):
        assert (config.version_policy.specific.versions, config.instance_group[0].count) == ([1], 1)

    deploy(transformer_only=True)
    deploy(transformer_only=True)
    assert served(folder) == (4, 4) and config_of(folder).version_policy.latest.num_versions == 1
    assert repository.latest(folder).settings.max_steps == 7
    assert [trt_attn.rollback(folder), trt_attn.rollback(folder)] == [3, 1]
    with pytest.raises(TrtAttnError, match="has none before it. Give --to one of: 2, 3, 4"):
        trt_attn.rollback(folder)
    assert (trt_attn.rollback(folder, to=2), served(folder)) == (2, (2, 2))


def test_one_that_is_cut_short_or_refused_leaves_one_whole_version_served(deploy, monkeypatch):
    folder, replace = deploy(max_queue=3), Path.replace
    before, unchanged = Release.read(folder), snapshot(folder)
    with pytest.raises(TrtAttnError, match="has no version 7. Give --to one of: 1, 2"):
        trt_attn.rollback(folder, to=7)
    with pytest.raises(TrtAttnError, match="is not a repository"):
        trt_attn.rollback(folder.parent)
    assert snapshot(folder) == unchanged

    def dying(source, target):
        if target.parent.name == "transformer":
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        trt_attn.rollback(folder)
    assert Release.read(folder) == before

    (folder / "transformer/config.pbtxt").write_text("version_policy {")
    with pytest.raises(TrtAttnError, match="config.pbtxt is missing or damaged.*--to"):
        trt_attn.rollback(folder)
    assert (trt_attn.rollback(folder, to=1), served(folder)) == (1, (1, 1))
    shutil.rmtree(folder / "transformer/1")
    with pytest.raises(TrtAttnError, match="names version 1, which is gone. Run trt-attn rollback with --to 2"):
        Release.read(folder)
    with pytest.raises(TrtAttnError, match="has no version 1"):
        trt_attn.rollback(folder, to=1)


@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_deploy_that_is_killed_at_any_rename_leaves_each_version_its_own_configuration(
    deploy, released, tmp_path, monkeypatch, rolled_back
):
    folder, states = released / "repository", []
    if rolled_back:
        trt_attn.rollback(deploy())

    def keeping_state(rename):
        def renamed(source, target):
            rename(source, target)
            states.append(shutil.copytree(folder, tmp_path / f"state {len(states)}"))

        return renamed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, keeping_state(getattr(Path, name)))
        deploy(instances=3)

    releases = [Release.read(state) for state in states]
    assert [release.version for release in releases] == [1] * (len(states) - 1) + [2 + rolled_back]
    for state, release in zip(states, releases, strict=True):
        for model in repository.MODELS:
            assert release.configs[model].instance_group[0].count == (1 if release.version == 1 else 3)
            by_triton_alone = repository.served_version(state, model)
            assert config_of(state, model).instance_group[0].count == (1 if by_triton_alone == 1 else 3)
    trt_attn.deploy(released / "bundle", states[-2], max_steps=5)
    after = Release.read(states[-2])
    assert after.version == 3 + rolled_back and repository.latest(states[-2]).settings.instances is None


def test_a_configuration_that_cannot_be_read_is_not_replaced(deploy, monkeypatch):
    folder, read_bytes = deploy(), Path.read_bytes
    unchanged = snapshot(folder)

    def refuse(path):
        if path == folder / "transformer/config.pbtxt":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", refuse)
    with pytest.raises(TrtAttnError, match="^Permission denied: .*config.pbtxt. Give this user access"):
        trt_attn.rollback(folder, to=1)
    assert snapshot(folder) == unchanged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_reads_alike_from_any_editor(released, encoding):
    before = model_config.read(file := released / "repository/transformer/config.pbtxt")
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert model_config.read(file) == before


def test_edits_to_a_configuration_stay_unless_an_option_changes_that_field(deploy, released, caplog):
    file = released / "repository/transformer/config.pbtxt"
    file.write_text(file.read_text().replace("count: 1", "count: 4") + 'metric_tags { key: "team" value: "ads" }')

    def edits():
        config = config_of(released / "repository")
        return config.instance_group[0].count, dict(config.metric_tags)

    folder = deploy(max_queue=3)
    assert edits() == (4, {"team": "ads"}) and config_of(folder).HasField("dynamic_batching")
    trt_attn.rollback(folder)
    assert edits() == (4, {"team": "ads"}) and not config_of(folder).HasField("dynamic_batching")
    deploy(instances=2)
    assert edits() == (2, {"team": "ads"}) and "its own instance_group" in caplog.text


def test_the_queues_bound_reaches_both_models_and_is_kept(deploy, released):
    def bounds():
        configs = Release.read(released / "repository").configs.values()
        return [each.dynamic_batching.default_queue_policy.max_queue_size for each in configs]

    assert bounds() == [64, 0]
    with pytest.raises(TrtAttnError, match="--max-queue is 0"):
        deploy(max_queue=0)
    deploy(max_queue=5, transformer_only=True)
    assert bounds() == [5, 5]
    deploy()
    assert bounds() == [5, 5]
