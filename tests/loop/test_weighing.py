"""The default weight, against one large batch, on losses that average different things."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evtrain
from evtrain import ConfigError, split
from evtrain_plugins import AutoMicrobatch, Compile
from tests.helpers import assert_same, quiet, record, sgd
from tests.sharding.backends import each, pack

pytestmark = pytest.mark.cpu

transformers = pytest.importorskip("transformers")
SMALL = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def bigram():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 6), nn.Linear(6, 16))


def texts(sizes=(2, 4, 6, 2, 4, 2, 2, 6)):
    """Batches of so many rows, which are padded from different lengths on."""
    draw, batches = torch.Generator().manual_seed(0), []
    for size in sizes:
        mask = torch.arange(9) < torch.randint(3, 10, (size, 1), generator=draw)
        ids = torch.randint(1, 16, (size, 9), generator=draw) * mask
        batches.append({"ids": ids, "mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return batches


def joined(batches):
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def losses(model, ids, labels):
    return F.cross_entropy(model(ids)[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def causal(model, batch):
    return F.cross_entropy(model(batch["ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def unshifted(model, batch):
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


def preference(model, batch):
    causal(model, batch)  # as a transformers model does when it is given the labels
    totals = losses(model, batch["ids"], batch["labels"]).sum(1)
    return -F.logsigmoid(0.1 * (totals[1::2] - totals[::2])).mean()


def masked_sum(model, batch):
    mask = batch["mask"][:, 1:]
    return (losses(model, batch["ids"], batch["ids"]) * mask).sum() / (mask.sum() + 1e-8)


def by_hand(model, loss, batches, window):
    optimizer = sgd(model)
    for start in range(0, len(batches), window):
        part = batches[start : start + window]
        optimizer.zero_grad()
        loss(model, joined(part)).backward()
        optimizer.step()
    return model


def check(build, loss, batches, reference=None, **options):
    model = build()
    trainer = quiet(model, loss, sgd(model), accumulate=2, **options)
    trainer.fit(split(batches))
    window = 2 * evtrain.world().size
    assert_same(trainer, by_hand(build(), reference or loss, batches, window), tolerance=2e-6)
    return trainer


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("loss", [causal, unshifted, preference, masked_sum])
def test_a_window_is_weighted_by_what_the_loss_averaged(loss):
    check(bigram, loss, texts()[:7])


def test_a_batch_needs_no_key_called_labels():
    def loss(model, batch):
        return causal(model, {"ids": batch[0], "labels": batch[1]})

    batches = [{0: batch["ids"], 1: batch["labels"]} for batch in texts()]
    trainer = quiet(model := bigram(), loss, sgd(model), accumulate=2)
    trainer.fit([tuple(batch.values()) for batch in batches])
    assert_same(trainer, by_hand(bigram(), loss, batches, 2))


def test_counters_and_metrics_follow_the_corrected_weight():
    def loss(model, batch):
        trainer.log("rows", len(batch["ids"]))
        return preference(model, {"ids": batch.pop("ids"), "labels": batch.pop("labels")})

    trainer = quiet(bigram(), loss, accumulate=2)
    weights = record(trainer, "post_step", lambda event: event.weight)
    assert trainer.train_step(texts((2, 6)))["rows"] == (2 * 2 + 6 * 6) / 8
    assert (weights, trainer.state.items) == ([8], 8)


@pytest.mark.ranks(1, 2)
def test_the_check_does_not_keep_a_window_from_being_retried():
    def loss(model, batch):
        if len(batch["ids"]) > 4:
            raise torch.OutOfMemoryError
        return preference(model, batch)

    check(bigram, loss, texts((4, 4, 4, 8)), preference, packs=[AutoMicrobatch()])


def hidden_mean(model, batch):
    return losses(model, batch["ids"], batch["labels"]).sum() * (1 / len(batch["ids"]))


@pytest.mark.ranks(1, 2)
def test_it_asks_where_nothing_settles_it_and_it_matters():
    trainer = quiet(bigram(), hidden_mean, accumulate=2)
    with pytest.raises(ConfigError, match=r'weight="rows", weight="tokens".*Trainer'):
        trainer.fit(split(texts()[1:]))
    assert_same(trainer, bigram(), tolerance=0)
    check(bigram, hidden_mean, texts(), weight="rows")
    unpadded = [{**batch, "labels": batch["ids"]} for batch in texts()] * 3
    trainer = check(bigram, hidden_mean, unpadded)
    with pytest.raises(ConfigError, match="weight="):
        trainer.fit(split(texts()[1:]))


def test_tokens_can_be_asked_for():
    def loss(model, batch):
        count = int((batch["labels"][:, 1:] != -100).sum())
        return losses(model, batch["ids"], batch["labels"]).sum() * (1 / count)

    check(bigram, loss, texts(), weight="tokens")
    with pytest.raises(ConfigError, match="Did you mean 'tokens'"):
        quiet(bigram(), weight="token")
    with pytest.raises(ConfigError, match="no tensor of integers"):
        quiet(bigram(), weight="tokens").fit([torch.ones(2)])


def test_only_the_first_steps_are_checked(monkeypatch):
    trainer = quiet(bigram(), preference, accumulate=2)
    trainer.fit(texts())
    monkeypatch.delattr("evtrain.loop.step.divisors_in_graph")
    trainer.fit(texts())
    assert trainer.state.items == 2 * 28


def library_job(kind):
    def build():
        torch.manual_seed(0)
        if kind == "seq2seq":
            sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
            config = transformers.T5Config(vocab_size=16, dropout_rate=0, **sizes)
            config.decoder_start_token_id = 0
            return transformers.T5ForConditionalGeneration(config)
        if kind == "causal":
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
        head = "BertForMaskedLM" if kind == "masked" else "BertForSequenceClassification"
        return getattr(transformers, head)(transformers.BertConfig(**SMALL))

    def loss(model, batch):
        labels = batch["ids"][:, 0] % 2 if kind == "classes" else batch["labels"]
        return model(input_ids=batch["ids"], attention_mask=batch["mask"], labels=labels).loss

    return build, loss


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq", "classes"])
def test_the_losses_of_transformers_need_no_argument(kind, compiled):
    build, loss = library_job(kind)
    batches = texts((2, 2, 2, 2))
    whole = joined(batches)
    packs = [Compile(backend="aot_eager")] if compiled else []
    check(build, loss, batches, packs=packs)
    found = quiet(build(), loss).evaluate(batches)["loss"]
    assert found == pytest.approx(loss(build(), whole).item(), rel=1e-5)


@pytest.mark.ranks(2)
@each(["fsdp", "zero2", "zero3", "sddp"])
def test_the_check_sees_through_each_backend(backend):
    build, loss = library_job("seq2seq")
    trainer = check(build, loss, batches := texts()[:7], packs=[pack(backend)])
    (model := build()).load_state_dict(trainer.full_state_dict())
    expected = loss(model, joined(batches)).item()
    assert trainer.evaluate(split(batches))["loss"] == pytest.approx(expected, rel=1e-5)


def exact_match(model, batch):
    return (batch["mask"].sum(1) > 6).float().mean()


@pytest.mark.ranks(1, 2)
def test_each_metric_is_weighted_by_what_it_averaged():
    def scores(model, batch):
        match = exact_match(model, batch)
        return {"loss": causal(model, batch), "percent": 100 * match, "number": match.item()}

    batches, trainer = texts((2, 4, 6, 2, 4, 2, 2, 6, 3, 5, 1)), quiet(bigram(), causal)
    whole = joined(batches)
    expected = {k: float(v) for k, v in torch.no_grad()(scores)(trainer.model, whole).items()}
    assert trainer.evaluate(split(batches), scores) == pytest.approx(expected)


@pytest.mark.ranks(1, 2)
def test_evaluate_asks_about_a_number_from_python_unless_weights_cannot_matter():
    def matches(model, batch):
        return sum(sum(row) > 6 for row in batch["mask"].tolist()) / len(batch["mask"])

    batches, trainer = texts(), quiet(bigram(), causal)
    with pytest.raises(ConfigError, match=r"weight=.*evaluate"):
        trainer.evaluate(split(batches), matches)
    expected = exact_match(None, joined(batches))
    found = trainer.evaluate(split(batches), matches, weight="rows")
    assert found == pytest.approx({"loss": expected.item()})
    assert trainer.evaluate(split(batches), lambda model, batch: 2.0) == {"loss": 2}
