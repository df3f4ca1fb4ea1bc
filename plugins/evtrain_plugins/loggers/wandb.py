"""Logs in Weights & Biases."""

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evtrain import ConfigError
from evtrain.errors import require_extra
from evtrain_plugins.loggers.base import EVERY
from evtrain_plugins.loggers.files import JSONLogger, local_path
from evtrain_plugins.loggers.tasks import Row

_OURS = ("id", "resume", "resume_from", "fork_from", "reinit")


class WandB(JSONLogger):
    """Log to a run of `project`, a row `every` steps. `options` go to `wandb.init`.

    A resume goes on in the same run, if that was finished at the checkpoint. Otherwise it has rows
    that W&B cannot take back, or may have lost some: a new run in the same group then gets the
    history up to the checkpoint, from a copy that is kept under `dir`.
    """

    background = True

    def __init__(
        self,
        project: str | None = None,
        every: int = EVERY,
        *,
        dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        require_extra("wandb", "wandb")
        if taken := [name for name in _OURS if name in options]:
            raise ConfigError(f"WandB sets {taken[0]} itself, from the checkpoint. Leave it out.")
        self._dir = local_path("WandB", os.environ.get("WANDB_DIR", ".") if dir is None else dir)
        super().__init__(self._dir / "wandb" / "evtrain" / "rows.jsonl", every)
        self._project, self._options = project, options
        # The client's own object, for images, tables and the like, while the log is open.
        self.run: Any = None
        self._run_is_whole = False

    def __repr__(self) -> str:
        return f"WandB({self._project!r})"

    def say(self, message: str) -> None:
        """Say nothing, since the name of the local copy is of no concern to the user."""

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        import wandb

        present = super().open(step, rewind)
        finished = self._receipt.exists() and "group" in self.place and not self.rewound
        run_id = self._receipt.read_text() if finished else secrets.token_hex(6)
        self._receipt.unlink(missing_ok=True)
        worked_before = "group" in self.place and next(self.rows(), None) is not None
        options = {"group": self.place.setdefault("group", run_id), **self._options}
        self._run_is_whole = False
        try:
            self.run = wandb.init(
                project=self._project,
                dir=self._dir,
                id=run_id,
                resume="allow" if finished else None,
                reinit="create_new",
                **options,
            )
        except (wandb.Error, TypeError) as error:
            if worked_before and type(error) is wandb.errors.CommError:
                raise ConnectionError(error) from error
            raise ConfigError(
                f"{self!r} cannot start its run: {error} Check its options, and run `wandb login` "
                'or pass mode="offline".'
            ) from error
        # W&B's own step must rise with each row, and a validation shares its step with a window.
        self.run.define_metric("*", step_metric="step")
        if not finished:
            for row in self.rows():
                self.run.log(row.flat())
        self._run_is_whole = True
        return present

    def reopen(self, step: int) -> Iterable[Row]:
        if self._run_is_whole:  # only the copy has failed
            return super().open(step, rewind=False)
        with suppress(Exception):
            self.run.finish(exit_code=1)
        return self.open(step, rewind=False)

    def write(self, row: Row) -> None:
        super().write(row)
        self._run_is_whole = False
        self.run.log(row.flat())
        self._run_is_whole = True

    def release(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))
        self._receipt.write_text(self.run.id)
        self.run = None

    @property
    def _receipt(self) -> Path:
        """A file with the id of the run that has every row of the copy."""
        return self.path.with_suffix(".finished")
