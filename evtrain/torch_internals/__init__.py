"""Every private name of torch that evtrain uses, each with its reason, in a module by subject.

Those in `shortcuts` only buy speed. The others have no public counterpart.
tests/test_torch_internals.py pins them on the oldest and the newest torch.
"""

# ruff: noqa: F403
from evtrain.torch_internals.compiler import *
from evtrain.torch_internals.dispatch import *
from evtrain.torch_internals.distributed import *
from evtrain.torch_internals.loaders import *
from evtrain.torch_internals.modules import *
from evtrain.torch_internals.optimizers import *
from evtrain.torch_internals.shortcuts import *
from evtrain.torch_internals.tensors import *
