"""Load, train, export and load again, against what the libraries themselves save."""

import peft
import pytest
import torch
import transformers as tf

from evtrain_plugins import Pretrained
from tests.export.families import (
    FAMILIES,
    assert_same_files,
    assert_same_logits,
    export_both_ways,
    holding,
    lora,
    on_disk,
    reloaded,
    trained,
)

pytestmark = pytest.mark.cpu

BACKENDS = ("ddp", "fsdp", "zero3")
# The other pairs run in a soak.
USUAL = {("mixtral", "fsdp"), ("llama", "zero3")}
CASES = [pytest.param(1, "ddp", family, id=f"{family}-plain") for family in FAMILIES] + [
    pytest.param(2, b, f, id=f"{f}-{b}", marks=() if (f, b) in USUAL else pytest.mark.soak)
    for f in FAMILIES
    for b in BACKENDS
]
every_family = pytest.mark.parametrize(("world_size", "backend", "family"), CASES)


def on_meta(kind, folder, adapter=None):
    with torch.device("meta"):
        model = kind(tf.AutoConfig.from_pretrained(folder))
        return model if adapter is None else peft.get_peft_model(model, adapter)


@every_family
def test_a_whole_model_is_what_save_pretrained_writes(backend, family, tmp_path):
    kind = on_disk(family, base := tmp_path / "base")
    trainer = trained(backend, on_meta(kind, base), family, packs=[Pretrained(base)])
    expected = holding(kind.from_pretrained(base), trainer)
    folder = export_both_ways(trainer, tmp_path)
    if trainer.world.rank == 0:
        expected.save_pretrained(tmp_path / "expected")
        assert_same_files(folder, tmp_path / "expected")
    assert_same_logits(model := reloaded(kind, folder), expected, family)
    assert not model.can_generate() or model.generation_config.num_beams == 3


@every_family
def test_lora_gives_pefts_adapter_and_pefts_merge(backend, family, tmp_path):
    kind = on_disk(family, base := tmp_path / "base")
    model = on_meta(kind, base, lora(family))
    trainer = trained(backend, model, family, packs=[Pretrained(base)])
    expected = holding(peft.get_peft_model(kind.from_pretrained(base), lora(family)), trainer)
    before = trainer.full_state_dict()
    adapter, merged = (export_both_ways(trainer, tmp_path, merge) for merge in (False, True))
    torch.testing.assert_close(trainer.full_state_dict(), before, atol=0, rtol=0)

    again = peft.PeftModel.from_pretrained(kind.from_pretrained(base), adapter)
    assert_same_logits(again, expected, family)
    assert_same_logits(reloaded(kind, merged), expected, family)
    with pytest.raises(AssertionError):
        assert_same_logits(kind.from_pretrained(base), expected, family)
    if trainer.world.rank == 0:
        expected.save_pretrained(tmp_path / "adapter")
        assert_same_files(adapter, tmp_path / "adapter")
        expected.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert_same_files(merged, tmp_path / "merged")
