"""Logs in an MLflow tracking store."""

import re
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from evtrain import ConfigError
from evtrain.errors import require_extra
from evtrain_plugins.loggers.base import EVERY, Logger, Row

_LONGEST_NAME = 250


class MLflow(Logger):
    """Log to a run of `experiment`, a row `every` steps. A resume goes on in the same run.

    Args:
        experiment: Its name. It is made if it is missing.
        tracking_uri: By default MLflow's own, which MLFLOW_TRACKING_URI sets.
        run_name: By default MLflow invents one.
        params: Settings to show beside a new run.
    """

    def __init__(
        self,
        experiment: str = "Default",
        every: int = EVERY,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(every)
        require_extra("mlflow", "mlflow")
        self._experiment, self._uri, self._run_name = experiment, tracking_uri, run_name
        self._params = dict(params or {})
        self._sending: Future[Any] | None = None

    def __repr__(self) -> str:
        return f"MLflow({self._experiment!r})"

    @property
    def run_id(self) -> str | None:
        """The run's id, once there is one."""
        return self.place.get("run")

    def label(self, name: str) -> str:
        # MLflow refuses other characters, and a name that as a path could be written shorter.
        parts = re.sub(r"[^\w./ :-]", "_", name).split("/")
        allowed = "/".join(part if part.strip(".") else "_" for part in parts)
        allowed = re.sub(r"^\.\.", "_", allowed)
        if allowed == name and len(name) <= _LONGEST_NAME:
            return name
        # The checksum keeps two such names apart.
        return f"{allowed[: _LONGEST_NAME - 9]}-{zlib.crc32(ascii(name).encode()):08x}"

    def open(self, step: int | None, rewind: bool) -> Iterable[Row]:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        try:
            self._client = client = MlflowClient(self._uri)
            run = self._own_run() or self._new_run()
            self.place = {"run": run.info.run_id}
            client.update_run(run.info.run_id, status="RUNNING")
            # MLflow cannot delete a value, so what it already has is not sent again.
            present = [
                Row(metric.step, 0, 0, {name: metric.value})
                for name in run.data.metrics
                if step is not None
                for metric in client.get_metric_history(run.info.run_id, name)
                if metric.step >= step
            ]
        except MlflowException as error:
            raise ConfigError(
                f"{self!r} cannot open its run: {error} Check tracking_uri and the experiment."
            ) from error
        self._sender = ThreadPoolExecutor(1, "evtrain-mlflow")
        return present

    def write(self, row: Row) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(row.time * 1000), row.step)
            for name, value in {"epoch": row.epoch, **row.values}.items()
        ]
        # One row is on its way while training goes on, so a slow server builds no backlog.
        self.sync()
        self._sending = self._sender.submit(
            self._client.log_batch, self.place["run"], metrics, synchronous=True
        )

    def sync(self) -> None:
        sending, self._sending = self._sending, None
        if sending is not None:
            sending.result()

    def release(self, failed: bool) -> None:
        self._sender.shutdown()
        status = "FAILED"
        try:
            self.sync()
            status = "FAILED" if failed else "FINISHED"
        finally:
            self._client.set_terminated(self.place["run"], status)

    def _own_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if self.run_id is None:
            return None
        try:
            run = self._client.get_run(self.run_id)
            experiment = self._client.get_experiment(run.info.experiment_id)
            if run.info.lifecycle_stage == "active" and experiment.name == self._experiment:
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        self.say(f"{self!r} does not have the checkpoint's run {self.run_id}, and begins another.")
        return None

    def _new_run(self) -> Any:
        from mlflow.entities import Param

        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        run = client.create_run(experiment, run_name=self._run_name)
        params = [Param(name, str(value)) for name, value in self._params.items()]
        client.log_batch(run.info.run_id, params=params, synchronous=True)
        return run
