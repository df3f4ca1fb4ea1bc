import io
import re
from contextlib import redirect_stderr, redirect_stdout

import pytest

import evtrain
from evtrain.cli import main
from evtrain.cli.demo import read_text
from tests.conftest import on_ranks
from tests.helpers import run_python
from tests.sharding.backends import BACKENDS

pytestmark = pytest.mark.cpu


def demo(*options, ranks=1):
    result = run_python("-m", "evtrain", "demo", "--steps=10", *options, ranks=ranks)
    return result.stdout, [float(loss) for loss in re.findall(r"val/loss (\S+)", result.stderr)]


def demo_in_process(text):
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as log:
        assert main(["demo", "--steps=5", f"--text={text}"]) == 0
    return output.getvalue(), [float(x) for x in re.findall(r"val/loss (\S+)", log.getvalue())]


def compare_with_one_rank(text, expected):
    output, losses = demo_in_process(text)
    if evtrain.world().rank == 0:
        assert losses == pytest.approx(expected, abs=1e-3)  # they are printed to four digits
        assert "ddp.replicate" in output
    else:
        assert (output, losses) == ("", [])


@pytest.mark.device
def test_the_demo_learns_the_same_on_one_rank_and_two(tmp_path):
    (text := tmp_path / "text").write_bytes(read_text(None).decode()[:6000].encode())
    output, losses = demo_in_process(text)
    assert len(losses) == 5
    assert losses == sorted(losses, reverse=True)
    assert output.index("pre_optimizer_step*") < output.index("Sample:")
    on_ranks(2, compare_with_one_rank, text=text, expected=losses)


@pytest.mark.soak
def test_the_demo_gives_the_same_curve_under_torchrun_with_each_backend():
    _, expected = demo()
    for backend in BACKENDS[:-1]:
        assert demo("--pack", backend, ranks=2)[1] == pytest.approx(expected, abs=1e-3), backend


@pytest.mark.soak
@pytest.mark.device
def test_the_float8_curve_stays_within_two_percent_of_bf16s():
    options = ["--steps=200", "--pack=bf16-mixed"]
    (output, losses), (_, expected) = demo(*options, "--pack=float8"), demo(*options)
    assert "in blocks.*.qkv (3)" in output
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.02)


def test_text_saved_on_windows_is_the_same_text(tmp_path):
    text = "naïve line\n" * 200
    (tmp_path / "text").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_text(tmp_path / "text") == text.encode()


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        (["--pack", "bf61"], b"x" * 2000, "Did you mean 'bf16'"),
        (["--steps", "0"], b"x" * 2000, "--steps is 0"),
        ([], b"short", "too short"),
        ([], "x".encode("utf-16") * 2000, "not UTF-8"),
        ([], None, "No such file"),
    ],
    ids=["pack", "steps", "short", "encoding", "missing"],
)
def test_bad_input_gets_one_line(tmp_path, capsys, options, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", "--text", str(tmp_path / "text"), *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
