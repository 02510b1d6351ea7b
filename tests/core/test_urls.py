from pathlib import Path

import pytest

import devkit
from devkit.core.urls import is_url, redacted
from tests.support.reporting import one_rank


@pytest.mark.parametrize("place", ["runs/a:b", "/tmp/s3://x", "auto", "./s3:/bucket"])
def test_a_path_is_no_url(place):
    assert not is_url(place) and redacted(place) == place


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@bucket/run",
        "s3://me:a/hunter2@b@bucket/run",
        "https://hunter2@bucket/run",
        "https://bucket/run?token=hunter2",
        "zip::ftp://me:hunter2@bucket/run",
        Path("s3://me:hunter2@bucket/run"),
    ],
)
def test_a_url_that_cannot_be_served_is_refused_without_its_password(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (
        lambda: devkit.parse_settings(["--out", str(url)]),
        lambda: devkit.parse_settings(["--resume", str(url)]),
        lambda: devkit.Loop(one_rank(), url, state={}, steps=1),
        lambda: devkit.RunFolder(one_rank(), "run", resume=url),
    ):
        with pytest.raises(devkit.Refusal, match="bucket/run") as refusal:
            attempt()
        assert "hunter2" not in str(refusal.value)
    assert not list(tmp_path.iterdir())
