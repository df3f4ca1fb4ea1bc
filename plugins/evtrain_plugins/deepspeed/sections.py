"""The config's optimizer and scheduler, built as the trainer's own."""

from typing import Any

import torch

from evtrain import ConfigError, Trainer
from evtrain.errors import unknown
from evtrain_plugins.deepspeed.config import Config

_UNKNOWN_LENGTH = 2**62


def add_optimizer(config: Config, trainer: Trainer) -> None:
    """Build the section's optimizer, or check that the trainer's own is the one it describes."""
    if "optimizer" not in config.values:
        return
    name = str(config.values["optimizer"].get("type"))
    options = dict(config.values["optimizer"].get("params", {}))
    factory = _optimizer_class(config, name, options)
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    for optimizer in trainer.optimizers:
        if type(optimizer).__name__.lower() not in (name.lower(), factory.__name__.lower()):
            raise ConfigError(
                f"{config} has optimizer.type = {name}, which contradicts the trainer's "
                f"{type(optimizer).__name__}. Remove one."
            )
        for key, value in options.items():
            if optimizer.defaults.get(key) != value:
                other = f"the trainer's optimizer with {key}={optimizer.defaults.get(key)}"
                raise config.contradiction(f"optimizer.params.{key} = {value}", other)
    if trainer.optimizers:
        return
    if config.given["optimizer"].get("params", {}).get("lr") == "auto":
        raise ConfigError(
            f'{config} has optimizer.params.lr = "auto", and the trainer has no optimizer to take '
            "it from. Write the rate there, or pass an optimizer."
        )
    if factory is torch.optim.AdamW and not config.values["optimizer"].get("params", {}).get(
        "torch_adam"
    ):
        options.setdefault("weight_decay", 0.0)  # DeepSpeed's default, where torch has 0.01
    trainer.optimizers.append(
        _build(config, "optimizer", factory, trainer.model.parameters(), options)
    )


def _optimizer_class(config: Config, name: str, options: dict[str, Any]) -> Any:
    """torch's own, unless the config asks for an op that DeepSpeed must compile."""
    from deepspeed.ops import adam, lion

    offloaded = "offload_optimizer" in config.values["zero_optimization"]
    if name.lower() in ("adam", "adamw"):
        decoupled = options.pop("adam_w_mode", True) or name.lower() == "adamw"
        if options.pop("torch_adam", True):
            return torch.optim.AdamW if decoupled else torch.optim.Adam
        options["adamw_mode" if offloaded else "adam_w_mode"] = decoupled
        return adam.DeepSpeedCPUAdam if offloaded else adam.FusedAdam
    known = {key: value for key, value in vars(torch.optim).items() if isinstance(value, type)}
    known["Lion"] = lion.DeepSpeedCPULion if offloaded else lion.FusedLion
    for key, factory in known.items():
        if key.lower() == name.lower():
            return factory
    raise unknown("optimizer in the DeepSpeed config", name, known, "Or pass one to the trainer.")


def add_scheduler(config: Config, trainer: Trainer) -> Any:
    """Build the section's scheduler. It is returned if it waits to be told the run's length."""
    from deepspeed.runtime import lr_schedules

    if "scheduler" not in config.values or not trainer.optimizers:
        return None
    name = str(config.values["scheduler"].get("type"))
    options = dict(config.values["scheduler"].get("params", {}))
    automatic = config.given["scheduler"].get("params", {}).keys() - options.keys()
    if trainer.schedules.all or len(trainer.optimizers) > 1:
        raise ConfigError(
            f"{config} has a scheduler section, which contradicts the trainer's own scheduler or "
            "its several optimizers. Remove one."
        )
    known = {**vars(torch.optim.lr_scheduler), **vars(lr_schedules)}
    if not hasattr(known.get(name), "step"):
        raise unknown("scheduler in the DeepSpeed config", name, lr_schedules.VALID_LR_SCHEDULES)
    (optimizer,) = trainer.optimizers
    supplied = {
        "warmup_max_lr": [group["lr"] for group in optimizer.param_groups],
        "warmup_num_steps": 1,  # the least that DeepSpeed takes: the trainer has no warm-up to give
        "total_num_steps": _UNKNOWN_LENGTH,
    }
    options |= {key: value for key, value in supplied.items() if key in automatic}
    scheduler = _build(config, "scheduler", known[name], optimizer, options)
    if hasattr(lr_schedules, name):
        # Its own leaves out the rates, which set_lr may have changed.
        scheduler.state_dict = lambda: {
            key: value
            for key, value in vars(scheduler).items()
            if key.endswith(("lrs", "iteration"))
        }
        scheduler.load_state_dict = vars(scheduler).update
    trainer.schedules.add(scheduler)
    return scheduler if "total_num_steps" in automatic else None


def _build(config: Config, section: str, factory: Any, first: Any, options: dict[str, Any]) -> Any:
    try:
        return factory(first, **options)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{config} has wrong {section}.params: {error}. Correct them.") from None
