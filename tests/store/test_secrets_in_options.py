"""A URL that is given where it does not belong is refused without showing its secrets."""

import pytest

import stepstore as ss
from stepstore.cli import main

URL = "https://me:hunter2@127.0.0.1:1/data/file.csv?token=hunter2"


@pytest.mark.parametrize(
    "arguments",
    [
        ["extract", URL, "store", "--model", "absent"],
        ["lengths", "RUN", "--out", URL],
        ["intervene", "RUN", "--run", "a", "--add", URL],
        ["intervene", "RUN", "--run", "a", "--ranking", URL, "--top", "1", "--zero"],
        ["show", "RUN", "--limit", URL],
        ["info", URL.replace("https", "ftp")],
        ["info", "RUN", URL],
    ],
)
def test_no_command_shows_the_secrets_of_a_url(run, capsys, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([run.path if each == "RUN" else each for each in arguments])
    printed = "".join(capsys.readouterr())
    assert "Error" in printed and "hunter2" not in printed


def test_an_error_keeps_no_secret():
    with pytest.raises(ss.StepstoreError) as caught:
        ss.open_result(URL)
    assert "127.0.0.1:1/data/file.csv" in str(caught.value) and "hunter2" not in repr(caught.value)
