import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import evtrain
from evtrain import ConfigError, split
from tests.helpers import Net, dataset, line_trainer, loader, quiet, record, rows, with_batch_norm

VALUES = torch.arange(1.0, 6.0)


def mean(model, batch):
    return {"mean": batch.mean(), "logits": batch, "label": "text", "one": 1}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("distributed_sampler", [False, True])
def test_the_mean_of_one_to_five_is_three(world_size, distributed_sampler):
    sampler = DistributedSampler(VALUES, world_size, evtrain.world().rank)
    trainer = line_trainer()
    items = record(trainer, "on_eval_batch", lambda event: len(event.batch))
    data = DataLoader(VALUES, 2, sampler=sampler if distributed_sampler else None)
    assert trainer.evaluate(data, mean) == {"mean": 3, "one": 1}
    assert trainer.world.reduce(sum(items)) == 5


def test_a_long_evaluation_stays_exact():
    batches = [rows(*[index] * (1 + index % 2)) for index in range(2500)]
    assert line_trainer().evaluate(batches, mean)["mean"] == pytest.approx(
        torch.cat(batches).double().mean().item(), abs=1e-9
    )


@pytest.mark.ranks(1, 2)
def test_batches_of_weight_zero_do_not_poison_the_mean():
    trainer = line_trainer()
    assert trainer.evaluate(split([torch.empty(0), rows(2), rows(4)]), mean)["mean"] == 3
    with pytest.raises(ConfigError, match="weight zero"):
        trainer.evaluate(split([torch.empty(0)]), mean)


@pytest.mark.ranks(1, 2, 3)
def test_predictions_come_in_the_datas_order_on_every_rank():
    outputs = quiet(with_batch_norm()).predict(loader(13))
    assert [len(output) for output in outputs] == [3, 3, 3, 3, 1]
    assert not outputs[0].requires_grad
    torch.testing.assert_close(torch.cat(outputs), with_batch_norm().eval()(dataset(13)[:][0]))


def test_predict_calls_the_model_as_its_signature_asks():
    class Sum(nn.Linear):
        def forward(self, a, b, scale=1):
            return (a + b) * scale

    trainer, one = quiet(Sum(1, 1)), torch.ones(1)
    batches = [(one, one, "label"), {"a": one, "b": one, "scale": 2, "label": 0}]
    assert [output.item() for output in trainer.predict(batches)] == [2, 4]
    assert trainer.predict([one], lambda model, batch: "text") == ["text"]


def test_modes_come_back_after_an_error():
    model = with_batch_norm()
    model[2].eval()
    with pytest.raises(ZeroDivisionError):
        quiet(model).evaluate(loader(), lambda model, batch: 1 / 0)
    assert [module.training for module in model] == [True, True, False, True]


@pytest.mark.ranks(2)
def test_evaluating_on_one_rank_alone_is_an_error_and_not_a_hang():
    trainer = quiet(Net())
    if trainer.world.rank == 0:
        trainer.on("post_step", lambda event: trainer.evaluate(loader()))
    with pytest.raises(ConfigError, match=r"rank 0 is in evaluate.*rank 1 is in fit"):
        trainer.fit(loader())
