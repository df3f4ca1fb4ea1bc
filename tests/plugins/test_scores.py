import pytest
import torch

from evtrain_plugins import TensorParallel, TorchMetrics
from tests.helpers import Net, dataset, loader, mse, quiet, record
from tests.sharding.backends import each_on_ranks, under

torchmetrics = pytest.importorskip("torchmetrics")


def build():
    return {
        "auroc": torchmetrics.AUROC("multiclass", num_classes=3),
        "recall": torchmetrics.Recall("multiclass", num_classes=3, average=None),
    }


@each_on_ranks(["ddp", "fsdp", "zero3"], plain=True)
@pytest.mark.parametrize("batch_size", [4, 20])
def test_metrics_are_exact_over_uneven_ranks_and_one_with_no_batch(backend, batch_size):
    def loss(model, batch):
        return {"loss": mse(model, batch), "logits": model(batch[0])}

    scores = TorchMetrics(build(), lambda output, batch: (output["logits"], batch[1].argmax(1)))
    trainer = under(backend, loss=loss, packs=[scores])
    heard = record(trainer, "on_eval_end", lambda event: dict(event.metrics))
    for _ in range(2):
        metrics = trainer.evaluate(loader(19, batch_size))
    (x, y), expected = dataset(19)[:], {}
    for name, metric in build().items():
        metric.sync_on_compute = metric._to_sync = False
        metric.update(Net()(x), y.argmax(1))
        expected[name] = metric.compute()
    assert metrics["auroc"] == pytest.approx(expected["auroc"].item())
    torch.testing.assert_close(
        torch.tensor([metrics[f"recall/{i}"] for i in range(3)]), expected["recall"]
    )
    assert heard == [metrics, metrics]


@pytest.mark.ranks(2)
def test_ranks_that_share_a_model_count_a_sample_once():
    scores = TorchMetrics(
        {"rows": torchmetrics.SumMetric()}, lambda output, batch: (len(batch[0]),)
    )
    divided = TensorParallel(2, {"first": "colwise_gather_output"})
    model = torch.nn.ModuleDict({"first": torch.nn.Linear(5, 4)})
    trainer = quiet(
        model, lambda model, batch: model.first(batch[0]).mean(), packs=[scores, divided]
    )
    assert trainer.evaluate(loader(19))["rows"] == 19
