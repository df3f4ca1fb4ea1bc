"""The packs that ship with evtrain. Each module is imported when its pack is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evtrain_plugins.averaging import EMA as EMA
    from evtrain_plugins.averaging import SWA as SWA
    from evtrain_plugins.capture import Capture as Capture
    from evtrain_plugins.checkpoint import Checkpoint as Checkpoint
    from evtrain_plugins.clip import ClipNorm as ClipNorm
    from evtrain_plugins.clip import ClipValue as ClipValue
    from evtrain_plugins.compiling import Compile as Compile
    from evtrain_plugins.ddp import DDP as DDP
    from evtrain_plugins.deepspeed import DeepSpeed as DeepSpeed
    from evtrain_plugins.fairscale import FairScale as FairScale
    from evtrain_plugins.float8 import Float8 as Float8
    from evtrain_plugins.fsdp import FSDP as FSDP
    from evtrain_plugins.fused import Fused as Fused
    from evtrain_plugins.loggers import CSVLogger as CSVLogger
    from evtrain_plugins.loggers import JSONLogger as JSONLogger
    from evtrain_plugins.loggers import Logger as Logger
    from evtrain_plugins.loggers import MLflow as MLflow
    from evtrain_plugins.loggers import Row as Row
    from evtrain_plugins.loggers import TensorBoard as TensorBoard
    from evtrain_plugins.loggers import WandB as WandB
    from evtrain_plugins.microbatch import AutoMicrobatch as AutoMicrobatch
    from evtrain_plugins.nonfinite import NonFinite as NonFinite
    from evtrain_plugins.own_losses import OwnLosses as OwnLosses
    from evtrain_plugins.own_losses import SetAttribute as SetAttribute
    from evtrain_plugins.precision import Precision as Precision
    from evtrain_plugins.pretrained import Pretrained as Pretrained
    from evtrain_plugins.progress import Progress as Progress
    from evtrain_plugins.recompute import ActivationCheckpointing as ActivationCheckpointing
    from evtrain_plugins.sam import SAM as SAM
    from evtrain_plugins.scores import TorchMetrics as TorchMetrics
    from evtrain_plugins.spikes import SpikeGuard as SpikeGuard
    from evtrain_plugins.stopping import EarlyStop as EarlyStop
    from evtrain_plugins.stopping import TimeLimit as TimeLimit
    from evtrain_plugins.summary import Summary as Summary
    from evtrain_plugins.summary import summarize as summarize
    from evtrain_plugins.teacher import Teacher as Teacher
    from evtrain_plugins.tensor_parallel import TensorParallel as TensorParallel
    from evtrain_plugins.tracing import Trace as Trace

_MODULES = {
    "ActivationCheckpointing": "recompute",
    "AutoMicrobatch": "microbatch",
    "Capture": "capture",
    "Checkpoint": "checkpoint",
    "ClipNorm": "clip",
    "ClipValue": "clip",
    "Compile": "compiling",
    "CSVLogger": "loggers",
    "DDP": "ddp",
    "DeepSpeed": "deepspeed",
    "EarlyStop": "stopping",
    "EMA": "averaging",
    "FairScale": "fairscale",
    "Float8": "float8",
    "FSDP": "fsdp",
    "Fused": "fused",
    "JSONLogger": "loggers",
    "Logger": "loggers",
    "MLflow": "loggers",
    "NonFinite": "nonfinite",
    "OwnLosses": "own_losses",
    "Precision": "precision",
    "Pretrained": "pretrained",
    "Progress": "progress",
    "Row": "loggers",
    "SAM": "sam",
    "SetAttribute": "own_losses",
    "SpikeGuard": "spikes",
    "summarize": "summary",
    "Summary": "summary",
    "SWA": "averaging",
    "Teacher": "teacher",
    "TensorBoard": "loggers",
    "TensorParallel": "tensor_parallel",
    "TimeLimit": "stopping",
    "TorchMetrics": "scores",
    "Trace": "tracing",
    "WandB": "loggers",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
