"""Logs in an MLflow tracking store."""

import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from evtrain import ConfigError
from evtrain.errors import require_extra
from evtrain_plugins.loggers.base import EVERY, Logger
from evtrain_plugins.loggers.log import keep_off_global_random
from evtrain_plugins.loggers.tasks import Row

_LONGEST_NAME = 250


class MLflow(Logger):
    """Log to a run of `experiment`, a row `every` steps. A resume goes on in the same run.

    Args:
        experiment: Its name. It is made if it is missing.
        tracking_uri: By default MLflow's own, which MLFLOW_TRACKING_URI sets.
        run_name: By default MLflow invents one.
        params: Settings to show beside a new run.
    """

    clients = (*Logger.clients, "mlflow")
    rows_per_call, background = 50, True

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
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        keep_off_global_random(self.clients)
        try:
            self._client = MlflowClient(self._uri)
            keep_off_global_random(self.clients)  # the store's modules are loaded only now
            _require_server(self._client.tracking_uri)
            if self._own_run() is None:
                self._begin_run()
            self._client.update_run(self.place["run"], status="RUNNING")
            if self.place.get("is_new"):
                params = [Param(name, str(value)) for name, value in self._params.items()]
                self._client.log_batch(self.place["run"], params=params, synchronous=True)
                self.place = {"run": self.place["run"]}
            # MLflow cannot delete a value, so what it already has is not sent again.
            return [] if step is None else self.reopen(step)
        except (MlflowException, ConnectionError) as error:
            is_down = not isinstance(error, MlflowException) or error.get_http_status_code() >= 500
            if is_down and self.run_id is not None:  # it has worked before
                raise ConnectionError(error) from error
            raise ConfigError(
                f"{self!r} cannot open its run: {error} Check tracking_uri and the experiment."
            ) from error

    def reopen(self, step: int) -> Iterable[Row]:
        run = self.place["run"]
        return [
            Row(metric.step, 0, metric.timestamp / 1000, {name: metric.value})
            for name in self._client.get_run(run).data.metrics
            for metric in self._client.get_metric_history(run, name)
            if metric.step >= step
        ]

    def write(self, row: Row) -> None:
        self._send([row])

    def write_all(self, rows: list[Row]) -> None:
        if type(self).write is MLflow.write:
            self._send(rows)
        else:  # a subclass wants to see each row
            super().write_all(rows)

    def _send(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(row.time * 1000), row.step)
            for row in rows
            for name, value in {"epoch": row.epoch, **row.values}.items()
        ]
        self._client.log_batch(self.place["run"], metrics, synchronous=True)

    def release(self, failed: bool) -> None:
        self._client.set_terminated(self.place["run"], "FAILED" if failed else "FINISHED")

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

    def _begin_run(self) -> None:
        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        run = client.create_run(experiment, run_name=self._run_name)
        # Noted at once, or a failure from here on would begin yet another.
        self.place = {"run": run.info.run_id, "is_new": True}


def _require_server(uri: str) -> None:
    """MLflow's client would try for four minutes before it said that nothing is there."""
    import requests

    if uri.startswith(("http://", "https://")):
        try:
            # Certificates are the client's business, and a slow server is still a server.
            with suppress(requests.exceptions.SSLError, requests.ReadTimeout):
                requests.head(uri, timeout=10)
        except requests.RequestException as error:
            raise ConnectionError(f"No server answers ({type(error).__name__}).") from error
