"""The same job under transformers' Trainer gives the same weights and the same log."""

import pytest
import torch
from torch.utils.data import DataLoader

from evtrain_plugins import ClipNorm, Teacher
from tests.conftest import on_ranks
from tests.helpers import assert_same, record, weights
from tests.sharding.backends import each, under
from tests.sharding.test_transformers import build, loss

pytestmark = pytest.mark.cpu

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("accelerate")


def samples():
    """Of unequal lengths, with the prompts masked."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 64, (4 + n % 5,), generator=generator).tolist() for n in range(24)]
    return [{"input_ids": ids, "labels": [-100] * 2 + ids[2:]} for ids in rows]


def pad(rows):
    batch = {
        key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)
        for key, fill in (("input_ids", 0), ("labels", -100))
    }
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


def parts(job):
    model = build("llama")
    if "lora" in job:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4))
    return model, transformers.DataCollatorWithFlattening() if "packed" in job else pad


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, 0.05, eps=0.01, weight_decay=0.1)


@pytest.fixture(scope="module", params=["full", "lora", "packed", "packed-lora"])
def theirs(request, tmp_path_factory):
    model, collate = parts(request.param)
    before = weights(model)
    arguments = transformers.TrainingArguments(
        tmp_path_factory.mktemp("run"),
        per_device_train_batch_size=2,
        per_device_eval_batch_size=24,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        warmup_steps=1,
        max_grad_norm=0.5,
        train_sampling_strategy="sequential",
        logging_steps=6,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, collate, samples(), samples(), optimizers=(adamw(model), None)
    )
    trainer.train()
    after = {name: value.numpy() for name, value in weights(model).items()}
    assert max((before[name] - weights(model)[name]).abs().max() for name in before) > 1e-2
    return (
        request.param,
        after,
        trainer.state.log_history[0]["loss"],
        trainer.evaluate()["eval_loss"],
    )


def train_alike(backend, theirs, accumulate):
    job, expected, logged, held_out = theirs
    model, collate = parts(job)
    trainer = under(
        backend,
        model,
        loss,
        adamw,
        scheduler=lambda optimizer, steps: transformers.get_scheduler(
            "linear", optimizer, 1, steps
        ),
        packs=[ClipNorm(0.5)],
        accumulate=accumulate,
    )
    rows = record(trainer, "on_metrics", lambda event: event.metrics, every=6)
    data = DataLoader(samples(), 2, collate_fn=collate)
    history = trainer.fit(data, data, epochs=1)
    assert_same(trainer, {name: torch.from_numpy(value) for name, value in expected.items()})
    assert sum(history["loss"]) / 6 == pytest.approx(logged, abs=1e-5)
    assert rows[0]["loss"] == pytest.approx(logged, abs=0.02)  # ours is weighted by tokens
    assert history["val/loss"] == [pytest.approx(held_out, abs=1e-5)]
    assert model.config.use_cache


def test_on_one_process(theirs):
    train_alike("ddp", theirs, accumulate=2)


@each(["ddp", "fsdp", "zero3"])
def test_on_two_ranks(backend, theirs):
    on_ranks(2, train_alike, backend=backend, theirs=theirs, accumulate=1)


def test_a_cache_is_still_there_for_those_who_decode_by_hand():
    trainer = under("ddp", build("llama"), loss)

    def cached_length(model, ids):
        return model(ids, position_ids=torch.arange(4)[None]).past_key_values.get_seq_length()

    assert trainer.predict([torch.ones(1, 4, dtype=torch.long)], cached_length) == [4]


def test_a_teacher_keeps_packed_sequences_apart_too():
    teacher, rows = build("llama"), samples()[:3]
    trainer = under("ddp", build("llama"), loss, packs=[Teacher(teacher)])
    packed = transformers.DataCollatorWithFlattening()(rows)
    (logits,) = trainer.predict([packed], lambda model, batch: teacher(**batch).logits)
    apart = [teacher(torch.tensor([row["input_ids"]])).logits for row in rows]
    torch.testing.assert_close(logits, torch.cat(apart, 1))
