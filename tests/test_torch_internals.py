"""torch's private names live in one module, do what it says, and may go if they only buy speed."""

import ast
import sys

import pytest
import torch
from torch import nn

from evtrain import torch_internals
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.cpu

# Those of other libraries: namedtuple, sys, os, transformers and torchmetrics.
NOT_TORCHS = {"_asdict", "_make", "_replace", "_current_frames", "_getframe", "_exit"}
NOT_TORCHS |= {"_auto_filter_for_recipe"}  # torchao, whose version is pinned
NOT_TORCHS |= {"_init_weights", "_update_count"}


def test_no_other_module_uses_a_private_name():
    paths = [*(ROOT / "evtrain").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
    found = []
    for path in paths:
        # The adapters use their own libraries' private parts, whose versions are pinned.
        if path.parent.name in ("torch_internals", "deepspeed", "fairscale"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            private = {name for name in names if name[0] == "_" and name[1] != "_"}
            if path.parent.name == "fsdp":  # the core names no backend, so its adapter has these
                private -= {"_get_fsdp_state", "_comm_ctx"}
            if (path.parent.name, path.stem) == ("export", "models"):  # transformers' own saving
                private -= {"_weight_conversions", "_keys_to_ignore_on_save"}
                private -= {"_original_source_patterns", "_original_target_patterns"}
                private -= {"_hf_peft_config_loaded"}
            if (path.parent.name, path.stem) == ("pretrained", "library"):  # and its loading
                private -= {"_weight_conversions", "_get_resolved_checkpoint_files"}
                private -= {"_get_dtype_plan", "_adjust_missing_and_unexpected_keys"}
            found += [f"{path.name}: {name}" for name in private - NOT_TORCHS]
    assert found == []


def test_without_the_names_that_buy_speed_it_is_still_the_plain_loop():
    script = """if True:
        import torch
        hidden = {name: getattr(torch, name) for name in dir(torch) if name.startswith(("_foreach_", "_fused_"))}
        for name in hidden:
            delattr(torch, name)
        engine, torch.autograd.Variable._execution_engine = torch.autograd.Variable._execution_engine, None
        enabled = vars(torch.autograd).pop("_profiler_enabled")
        from evtrain import Trace, torch_internals
        vars(torch).update(hidden)
        torch.autograd.Variable._execution_engine, torch.autograd._profiler_enabled = engine, enabled

        from evtrain_plugins import EMA, ClipNorm, ClipValue
        from tests.helpers import *
        assert torch_internals.foreach_norm.__name__ == "one_by_one"
        for pack, edit in (ClipNorm(0.1), clip_norm(0.1)), (ClipValue(0.1), clip_value(0.1)):
            trainer = quiet(with_batch_norm(), packs=[pack, EMA(), Trace()])
            trainer.fit(loader(24))
            assert_same(trainer, plain_loop(with_batch_norm(), loader(24), edit=edit))
        print(quiet(Net()).explain())
    """  # noqa: E501
    assert "AdamW has no fused kernel" in run_python("-c", script).stdout


def test_the_quick_names_are_all_there():
    assert torch_internals.foreach_norm is torch._foreach_norm
    assert torch_internals.fused_adamw_ is torch._fused_adamw_
    assert torch_internals.shortcuts._run_backward is not None
    assert torch_internals.profiler_enabled() is False


def test_modules():
    module = nn.Sequential(nn.Linear(2, 2))
    module.register_buffer("kept", torch.zeros(1))
    module.register_buffer("later", None, persistent=False)
    assert list(torch_internals.own_buffers(module)) == ["kept", "later"]
    assert [torch_internals.is_persistent(module, n) for n in ("kept", "later")] == [True, False]
    assert list(torch_internals.own_parameters(module[0])) == ["weight", "bias"]
    renamed = torch_internals.renamed_state(module.state_dict(), lambda key: f"a.{key}")
    assert (next(iter(renamed)), renamed._metadata["a.0"]) == ("a.kept", {"version": 1})
    torch_internals.convert_own_tensors(module, torch.Tensor.double)
    assert (module.kept.dtype, module[0].weight.dtype) == (torch.float64, torch.float32)
    assert getattr(torch.compile(module), torch_internals.COMPILED_CHILD) is module
    assert isinstance(nn.SyncBatchNorm(1), torch_internals.BatchNorm)
    assert hasattr(nn.MultiheadAttention, torch_internals.RESET_METHODS[1])


def test_tensors():
    tensor = torch.zeros(1, requires_grad=True)
    before = torch_internals.version(tensor)
    tensor.detach().add_(1)
    assert torch_internals.version(tensor) > before
    with torch_internals.version_kept(tensor):
        tensor.detach().add_(0)
    assert torch_internals.version(tensor) == before + 1
    assert not torch_internals.has_gradient_hooks(tensor)
    tensor.register_post_accumulate_grad_hook(lambda _: None)
    assert torch_internals.has_gradient_hooks(tensor)


@pytest.mark.filterwarnings("error")
def test_optimizers_and_schedulers():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    inner = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    chained = torch.optim.lr_scheduler.ChainedScheduler([inner])
    assert list(torch_internals.inner_schedulers(chained)) == [inner]
    assert not torch_internals.has_custom_step(optimizer)
    torch_internals.mark_stepped(optimizer)
    inner.step()
    optimizer.register_step_post_hook(lambda *_: calls.append("the user's"))
    assert torch_internals.has_custom_step(optimizer)
    torch_internals.prepend_step_post_hook(optimizer, lambda *_: calls.append("ours"))
    optimizer.step()
    assert calls == ["ours", "the user's"]


def test_what_capture_and_compile_ask():
    tensor, found = torch.zeros(1, requires_grad=True), []
    handle = tensor.register_hook(torch.neg)
    assert torch_internals.tensor_hooks(tensor) == {handle.id: torch.neg}
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert torch_internals.function_modes()[-1] is mode
    compiled = torch.compile(lambda: found.append(sys._getframe(1)), backend="eager")
    with torch.compiler.set_stance("force_eager"):
        compiled()
    assert torch_internals.enters_compiled_code(found[0])
    assert not torch_internals.enters_compiled_code(sys._getframe())
