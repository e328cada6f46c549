import pytest

from sglang_guard.launch import launch_server_arguments


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [
        ("--model m --tp-size 2 --config a.yaml", "--model m --tp-size 2 --config a.yaml"),
        ("org/m --port 1", "--model-path org/m --port 1"),
        ("--model-type llm org/m --nice -1", "--model-path org/m --nice -1"),
        ("--model-path m --model-type=auto -h", "--model-path m -h"),
        ("", ""),
    ],
)
def test_the_launcher_takes_the_arguments_of_sglang_serve(given, passed_on):
    assert launch_server_arguments(given.split()) == passed_on.split()


def test_a_server_that_cannot_be_guarded_is_refused_by_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        launch_server_arguments(["org/m", "--model-type", "diffusion"])
    assert "diffusion" in capsys.readouterr().err
