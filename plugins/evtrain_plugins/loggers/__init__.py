"""Loggers on `on_metrics`. Each imports its client when it first writes."""

from evtrain_plugins.loggers.base import Logger
from evtrain_plugins.loggers.files import CSVLogger, JSONLogger
from evtrain_plugins.loggers.mlflow import MLflow
from evtrain_plugins.loggers.tasks import Row
from evtrain_plugins.loggers.tensorboard import TensorBoard
from evtrain_plugins.loggers.wandb import WandB

__all__ = ["CSVLogger", "JSONLogger", "Logger", "MLflow", "Row", "TensorBoard", "WandB"]
