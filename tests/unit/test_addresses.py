"""Addresses in options, and the settings of the connection. No server is asked."""

import os

import pytest

from mindone_opensora.base import s3
from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, dump, resolve_training
from tests.object_storage import settings_for

WITH_SECRETS = [
    "s3://key:hunter2@clips/a",
    "s3://key:hun/ter2@clips/a",
    "s3://hunter2@clips/a",
    "s3://clips/a.csv?X-Amz-Signature=hunter2",
    "https://user:hunter2@127.0.0.1/a.csv",
    " S3://key:hunter2@clips/a",
]


def test_an_address_stays_as_it_was_typed():
    config = resolve_training([Layer("Flags", {"csv_path": "s3://a/p-{0..9}.tar", "cache_folder": "s3://a/b@2/"})])
    assert (config.data.csv_path, config.data.cache_folder) == ("s3://a/p-{0..9}.tar", "s3://a/b@2/")
    assert '"s3://a/b@2/"' in dump(config)


@pytest.mark.parametrize("address", WITH_SECRETS)
@pytest.mark.parametrize("option", ["csv_path", "video_folder", "cache_folder", "val_csv_path", "output_path", "path"])
def test_credentials_are_refused_and_not_shown(option, address):
    settings = {"datasets": [{"path": address, "repeats": -1}]} if option == "path" else {option: address}
    with pytest.raises(UserError, match=option) as caught:
        resolve_training([Layer("Flags", settings)])
    assert "ter2" not in str(caught.value)


@pytest.fixture
def environment(monkeypatch, tmp_path):
    pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in settings_for("http://127.0.0.1:1", tmp_path).items():
        monkeypatch.setenv(name, value)
    return monkeypatch.setenv


def test_obs_gets_the_bucket_in_the_host_its_region_and_no_trailing_checksum(environment):
    class Unsent(Exception):
        pass

    def keep(request, **_):
        raise Unsent(request)

    environment("AWS_ENDPOINT_URL", "https://obs.cn-north-4.huawei.invalid")
    files = s3.connection().files
    files.s3.meta.events.register("before-send", keep)
    with pytest.raises(Unsent) as caught:
        files.call_s3("put_object", Bucket="clips", Key="a", Body=b"1")
    request = caught.value.args[0]
    assert request.url == "https://clips.obs.cn-north-4.huawei.invalid/a"
    assert b"/cn-north-4/s3/" in request.headers["Authorization"]
    assert not [name for name in request.headers if "checksum" in name.lower() or "trailer" in name.lower()]


def test_faulty_settings_are_refused_and_not_shown(environment, tmp_path):
    (tmp_path / "keys").write_text("aws_secret_access_key = hunter2\n")
    for name, value in [
        ("AWS_ENDPOINT_URL", "http://key:hunter2@127.0.0.1:1"),
        ("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys")),
    ]:
        environment(name, value)
        with pytest.raises(UserError, match="AWS_") as caught:
            s3.connection()
        assert "hunter2" not in str(caught.value)
        environment("AWS_ENDPOINT_URL", "http://127.0.0.1:1")


@pytest.mark.parametrize("line", ["prepare {} --output_path out", "convert weights {}", "report {}", "scan {}"])
def test_no_command_shows_the_credentials_of_an_address(line, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, _, arguments = line.format("s3://key:secret@bucket/clips").partition(" ")
    error = script(command, arguments, status=2).err
    assert "address" in error and "secret" not in error and not list(tmp_path.iterdir())
