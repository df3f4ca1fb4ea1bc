import os
import pty
import re
from contextlib import redirect_stderr

import pytest

from evtrain_plugins import Progress
from tests.helpers import line_loss, line_trainer, rows


def test_plain_lines_without_a_terminal(capsys):
    def loss(model, batch):
        return {"loss": line_loss(model, batch), "\x1b[2J[red]": 1}

    line_trainer(loss=loss, packs=[Progress()]).fit([rows(1)] * 3, [rows(1)], epochs=2)
    first, *validations, last = capsys.readouterr().err.splitlines()
    assert first == "epoch 1  step 1/6  loss 0"
    assert validations[0] == r"step 3  val/loss -3  val/\x1b[2J[red] 1"
    assert re.fullmatch(r"epoch 2  step 6/6  loss -5  [\d.]+ steps/s  0:00:00 left", last)


def test_data_without_a_length_shows_no_total(capsys):
    line_trainer(packs=[Progress()]).fit(iter([rows(1)] * 2))
    assert "step 2  loss -1" in capsys.readouterr().err


def test_a_bar_in_a_terminal_leaves_standard_output_and_the_cursor_alone(capsys, monkeypatch):
    trainer = line_trainer(packs=["progress"])
    trainer.on("post_step", lambda event: print("mine"), once=2)
    trainer.on("post_step", lambda event: 1 / 0, once=3)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    reader, writer = pty.openpty()
    with open(writer, "w", encoding="utf-8") as terminal, redirect_stderr(terminal):  # noqa: PTH123
        with pytest.raises(ZeroDivisionError):
            trainer.fit([rows(1)] * 5)
        print("Traceback", file=terminal, flush=True)
        shown = ""
        while "Traceback" not in shown:
            shown += os.read(reader, 65536).decode()
    os.close(reader)
    assert capsys.readouterr().out == "mine\n"
    assert "━" in shown
    assert "step 1/5" in shown
    assert shown.rindex("\x1b[?25l") < shown.rindex("\x1b[?25h") < shown.index("Traceback")
