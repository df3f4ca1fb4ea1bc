"""A user's DeepSpeed config, reconciled with the trainer and its packs."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from evtrain import ConfigError, world
from evtrain.concerns import Clipping, Dtypes, LossScale
from evtrain.errors import require_count, unknown

MOST_BYTES = 2**20
_SECTIONS = {
    *("zero_optimization", "fp16", "bf16", "bfloat16", "torch_autocast", "optimizer", "scheduler"),
    *("data_types", "activation_checkpointing", "aio", "checkpoint", "timers", "flops_profiler"),
    *("tensorboard", "wandb", "csv_monitor", "comet", "comms_logger"),
}
_SETTINGS = _SECTIONS | {
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("gradient_clipping", "prescale_gradients", "gradient_predivide_factor", "steps_per_print"),
    *("communication_data_type", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "disable_allgather", "log_level"),
}
# They do nothing here: DeepSpeed does not read them, or only for its own data loader.
_WITHOUT_EFFECT = {"comms_config", "dataloader_drop_last", "vocabulary_size", "autotuning"}
# Harmless while they are off. Each has the setting that turns it on, and what to do then.
_ALONE = "Only data parallelism is supported. Remove it."
_GONE = "DeepSpeed no longer has it. Remove it."
_FEATURES = {
    "compile": ("deepcompile", "Turn it off, and add the Compile pack."),
    "amp": ("enabled", "Turn it off, and add a Precision pack."),
    "tensor_parallel": ("autotp_size", _ALONE),
    **dict.fromkeys(["pipeline", "expert_parallel", "sequence_parallel_size"], ("enabled", _ALONE)),
    **dict.fromkeys(["hybrid_engine", "data_efficiency"], ("enabled", "It is not supported.")),
    **dict.fromkeys(["sparse_gradients", "elasticity", "nebula", "eigenvalue"], ("enabled", _GONE)),
    **dict.fromkeys(["curriculum_learning", "progressive_layer_drop"], ("enabled", _GONE)),
}
_QUOTED = re.compile(r"\s*(true|false|yes|no|[-+]?[\d.]+(e[-+]?\d+)?)[\s,]*", re.IGNORECASE)
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}  # the least stage for each


class Config:
    """The settings as given, with each "auto" left out until the trainer supplies it."""

    def __init__(
        self, source: Any, stage: int | None, offload_optimizer: bool, offload_parameters: bool
    ) -> None:
        is_file = isinstance(source, str | os.PathLike)
        self._title = f"The DeepSpeed config{f' {source}' if is_file else ''}"
        given = self._read(Path(source)) if is_file else {} if source is None else source
        if not isinstance(given, Mapping):
            raise ConfigError(f"{self} must be a JSON object, a dict, or the path of a JSON file.")
        self.given: dict[str, Any] = copy.deepcopy(_without(given, _is_comment))
        self._check_keys()
        self.values = _without(self.given, _is_auto)
        for key in self.values.keys() - _SETTINGS:
            del self.values[key]
        if "bfloat16" in self.values:
            self.values.setdefault("bf16", self.values.pop("bfloat16"))
        self._zero: dict[str, Any] = self.values.setdefault("zero_optimization", {})
        self.stage = self._agree_stage(stage)
        self._agree_offload(
            dict(zip(_OFFLOADS, (offload_optimizer, offload_parameters), strict=True))
        )

    def __str__(self) -> str:
        return self._title

    def contradiction(self, setting: str, other: str) -> ConfigError:
        return ConfigError(
            f'{self} has {setting}, which contradicts {other}. Change one, or write "auto" in '
            "the config."
        )

    def agree_dtypes(self, declared: Dtypes | None) -> Dtypes | None:
        """An enabled fp16 or bf16 section means 16-bit parameters, with 32-bit master copies."""
        switches = {name: self._switch(name) for name in _HALVES}
        enabled = [name for name, on in switches.items() if on]
        if len(enabled) > 1:
            raise ConfigError(f"{self} enables both fp16 and bf16. Keep one.")
        pack = f"Precision('{declared}')"
        for name, dtype in _HALVES.items():
            wanted = declared is not None and dtype in (declared.parameters, declared.autocast)
            if declared is not None and switches[name] and not wanted:
                raise self.contradiction(f"{name}.enabled = true", pack)
            if declared is not None and switches[name] is False and declared.parameters == dtype:
                raise self.contradiction(f"{name}.enabled = false", pack)
        static = self.values.get("fp16", {}).get("loss_scale", 0)
        if declared == Dtypes(torch.float16) and not enabled and static not in (0, 1):
            raise self.contradiction(f"fp16.loss_scale = {static}", f"{pack}, which scales no loss")
        if self._switch("torch_autocast"):
            half = "bf16" if "b" in str(self.values["torch_autocast"].get("dtype")) else "fp16"
            if enabled or declared != Dtypes(autocast=_HALVES[half]):
                raise ConfigError(
                    f"{self} enables torch_autocast in {half}. Add Precision('{half}') in place of "
                    "any other precision, and turn the fp16 and bf16 sections off."
                )
        return Dtypes(_HALVES[enabled[0]]) if enabled else declared

    def engine_dtype(self, dtypes: Dtypes | None) -> torch.dtype:
        """At stage 0 the engine's 16-bit modes give wrong updates, so it is not told of them."""
        if dtypes is not None and not self.stage and (self._switch("fp16") or self._switch("bf16")):
            raise ConfigError(
                f"{self} enables a 16-bit mode at stage 0, where DeepSpeed applies wrong updates. "
                'Use stage 1, or write "auto" there and add a Precision pack.'
            )
        return dtypes.parameters if dtypes is not None and self.stage else torch.float32

    @property
    def scales_loss(self) -> bool:
        """Where Precision("16-true") alone has chosen float16, the loss is not scaled."""
        return bool(self._switch("fp16"))

    def agree_scaling(self, declared: LossScale | None) -> dict[str, float]:
        """Attributes for the engine's scaler, where the config leaves them to a Precision pack."""
        if declared is None:
            return {}
        fp16, default = self.values["fp16"], LossScale()
        static, power = float(fp16.get("loss_scale", 0)), fp16.get("initial_scale_power")
        initial = static or (None if power is None else 2 ** int(power))
        window = "none, as its scale is static" if static else fp16.get("loss_scale_window")
        settings: dict[str, float] = {}
        for attribute, name, configured, wanted, usual in [
            ("cur_scale", "initial_scale", initial, declared.initial, default.initial),
            (
                "scale_window",
                "growth_interval",
                window,
                declared.growth_interval,
                default.growth_interval,
            ),
        ]:
            if configured is None:
                settings[attribute] = wanted
            elif wanted not in (configured, usual):
                raise self.contradiction(
                    f"an fp16 {name} of {configured}", f"Precision({name}={wanted})"
                )
        if "hysteresis" not in fp16:
            settings |= {"delayed_shift": 1, "cur_hysteresis": 1}
        return settings

    def agree_clipping(self, declared: Clipping | None) -> Clipping | None:
        limit = self.values.get("gradient_clipping")
        if limit is None:
            return declared
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 0:
            raise ConfigError(
                f"{self} has gradient_clipping = {limit!r}. Give a number, 0 or more."
            )
        own = Clipping("norm", float(limit)) if limit else None
        if declared is not None and declared != own and (own or declared.by == "norm"):
            pack = f"Clip{declared.by.title()}({declared.max})"
            raise self.contradiction(f"gradient_clipping = {limit}", pack)
        return declared or own

    def agree_batch(self, accumulate: int, ranks: int) -> int | None:
        """The micro-batch size that the config asks for, if it does."""
        keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        for key in self.values.keys() & keys:
            require_count(f"{self}'s {key}", self.values[key])
        total, micro, steps = map(self.values.get, keys)
        if steps not in (None, accumulate):
            raise self.contradiction(
                f"{keys[2]} = {steps}", f"the trainer's accumulate={accumulate}"
            )
        if total is not None:
            micro = micro or total // (accumulate * ranks)
            if total != micro * accumulate * ranks:
                other = f"{ranks} ranks with accumulate={accumulate} and micro-batches of {micro}"
                raise self.contradiction(f"{keys[0]} = {total}", other)
        return micro

    def for_engine(
        self, dtypes: Dtypes | None, accumulate: int, entries: int, block: int = 0, spare: int = 0
    ) -> dict[str, Any]:
        """What `deepspeed.initialize` is given.

        The model has `entries` weights, its largest block has `block`, and the device has room to
        spare for `spare` of them.
        """
        config = copy.deepcopy(self.values)
        for key in ("optimizer", "scheduler", "torch_autocast", "train_batch_size"):
            config.pop(key, None)
        micro = self.agree_batch(accumulate, world().size) if entries else None
        config.update(
            train_micro_batch_size_per_gpu=micro or 1,
            gradient_accumulation_steps=accumulate,
            gradient_clipping=0.0,
            zero_allow_untested_optimizer=True,
            zero_force_ds_cpu_optimizer=False,
        )
        for name, dtype in _HALVES.items():
            config.setdefault(name, {})["enabled"] = self.engine_dtype(dtypes) == dtype
        if not self.scales_loss:
            config["fp16"]["loss_scale"] = 1
        zero = config["zero_optimization"]
        zero["stage"] = self.stage
        # Both are for speed alone. The first reorders the master copy without saying so, and at
        # stage 1 the second loses gradients that the last micro-batch did not reach.
        zero["round_robin_gradients"] = False
        if self.stage == 1:
            zero["overlap_comm"] = False
        if self.stage == 3 and block:
            # By default it would keep up to a billion entries gathered, however small the device.
            for key, blocks in (("max_live_parameters", 2), ("max_reuse_distance", 1)):
                if key not in zero:
                    zero.setdefault(f"stage3_{key}", min(max(blocks * block, spare), 10**9))
            entries = min(entries, max(block, spare // 4))
        # The default bucket is 2 GB, however small the model.
        zero.setdefault("reduce_bucket_size", min(entries + 1024, 500_000_000))
        if self.stage in (1, 2) and "offload_optimizer" not in zero:
            zero["compute_grad_norm"] = False  # the trainer has it, and has judged by it
        return config

    def _switch(self, section: str) -> bool | None:
        enabled = self.values.get(section, {}).get("enabled")
        if enabled is not None and not isinstance(enabled, bool):
            raise ConfigError(
                f'{self} has {section}.enabled = {enabled!r}. Write true, false or "auto".'
            )
        return enabled

    def _read(self, path: Path) -> Any:
        import hjson  # DeepSpeed's own reader, which allows comments

        try:
            path = path.expanduser()
            if path.stat().st_size > MOST_BYTES:
                raise ConfigError(f"{self} is over {MOST_BYTES >> 20} MiB. Give the config's path.")
            text = path.read_text(encoding="utf-8-sig")
            if not text.strip():
                raise ConfigError(f"{self} is empty. Write {{}} for the defaults.")
            return hjson.loads(text, object_pairs_hook=self._unique)
        except (OSError, UnicodeDecodeError, hjson.HjsonDecodeError, RuntimeError) as error:
            raise ConfigError(f"{self} cannot be read as UTF-8 JSON: {error}") from None

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and not _is_comment(key, value):
                raise ConfigError(f"{self} has {key!r} twice. Keep one.")
            found[key] = value
        return found

    def _check_keys(self) -> None:
        for key, value in self.given.items():
            if key in _FEATURES:
                switch, remedy = _FEATURES[key]
                level = (
                    value.get(switch, any(value) and key != "compile")
                    if isinstance(value, Mapping)
                    else value
                )
                if level is True or level not in (None, 0, 1):
                    raise ConfigError(f"{self} turns on {key}. {remedy}")
            elif key not in _SETTINGS and key not in _WITHOUT_EFFECT:
                remedy = "Remove it if it is a note, or begin its name with an underscore."
                raise unknown("setting in the DeepSpeed config", key, _SETTINGS, remedy)
            if key in _SECTIONS and not isinstance(value, Mapping):
                raise ConfigError(f"{self} has {key} = {value!r}. Write it as a section: {{...}}.")
            if key in _SETTINGS - _SECTIONS:
                self._refuse_quoted(key, value)
        zero = self.given.get("zero_optimization", {})
        for key in zero.keys() & {"zenflow", "reflow"}:
            raise ConfigError(f"{self} has {key}, which takes the optimizer's place. Remove it.")
        for key in zero.keys() & {"cpu_offload", "cpu_offload_param"}:
            self._refuse_quoted(f"zero_optimization.{key}", zero[key])
        for name in ("optimizer", "scheduler"):
            section = self.given.get(name, {})
            for key in section.keys() - {"type", "params", "legacy_fusion"}:
                raise unknown(f"setting in the config's {name} section", key, ["type", "params"])
            if not isinstance(params := section.get("params", {}), Mapping):
                raise ConfigError(f"{self} has {name}.params = {params!r}. Write it as {{...}}.")
            for key, value in params.items():
                self._refuse_quoted(f"{name}.params.{key}", value)

    def _refuse_quoted(self, key: str, value: Any) -> None:
        """For the settings that DeepSpeed does not check, where any text would count as true."""
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, str) and _QUOTED.fullmatch(each):
                raise ConfigError(
                    f"{self} has {key} = {value!r}, which is text. Write a number, true or false, "
                    "without quotes."
                )

    def _agree_stage(self, stage: int | None) -> int:
        configured = self._zero.get("stage")
        if stage is not None and configured not in (None, stage):
            raise self.contradiction(f"stage = {configured!r}", f"DeepSpeed(stage={stage})")
        # A config without the section means stage 0 to DeepSpeed.
        default = 0 if self.given and "zero_optimization" not in self.given else 2
        chosen = next(each for each in (stage, configured, default) if each is not None)
        if type(chosen) is not int or not 0 <= chosen <= 3:
            raise ConfigError(f"DeepSpeed's stage is {chosen!r}. Choose 0, 1, 2 or 3.")
        return chosen

    def _agree_offload(self, wanted: dict[str, bool]) -> None:
        for key, least_stage in _OFFLOADS.items():
            older = self._zero.pop(
                "cpu_offload" if key == "offload_optimizer" else "cpu_offload_param", None
            )
            section = self._zero.pop(key, None) or ({"device": "cpu"} if older else {})
            if not isinstance(section, Mapping):
                raise ConfigError(f'{self} has {key} = {section!r}. Write {{"device": "cpu"}}.')
            device = section.get("device", "cpu" if wanted[key] else "none")
            if wanted[key] and device == "none":
                raise self.contradiction(f'{key}.device = "none"', "the pack's offload argument")
            if device == "none":
                continue
            if device != "cpu":
                raise ConfigError(f'{self} has {key}.device = {device!r}. Only "cpu" is supported.')
            if self.stage < least_stage:
                raise ConfigError(
                    f"{key} needs ZeRO stage {least_stage}, not {self.stage}. Raise it."
                )
            self._zero[key] = {**section, "device": device}


def _is_auto(key: str, value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_comment(key: str, value: object) -> bool:
    return str(key).lower().startswith(("_", "//", "#", "$", "comment"))


def _without(values: Mapping[str, Any], drop: Callable[[str, object], bool]) -> dict[str, Any]:
    return {
        key: _without(value, drop) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not drop(key, value)
    }
