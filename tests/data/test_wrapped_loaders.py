"""Subclasses and wrappers of a DataLoader give the batches that they give in a plain loop."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from tests.data.test_recovery import Prefetching
from tests.data.test_resuming import in_parts, job
from tests.data.test_sharing import Numbers

pytestmark = pytest.mark.cpu


class Dropping(DataLoader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if batch.sum() % 3)


class Repeating(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield from (batch, -batch)

    def __len__(self):
        return 2 * super().__len__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class Offset(Wrapper):
    def set_epoch(self, epoch):
        self.loader.sampler.set_epoch(epoch + 10)


def sampled(kind=DataLoader):
    return kind(Numbers(12), 2, sampler=DistributedSampler(range(12), 1, 0))


def by_hand(loader, epochs):
    seen = []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        seen += torch.cat(list(loader)).flatten().tolist()
    return seen


def noisy(samples):
    return default_collate(samples) + torch.randint(100, ())


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [Dropping, Repeating])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=len)
def test_a_subclass_that_drops_or_repeats_batches_resumes_exactly(kind, workers, tmp_path):
    def build():
        return kind(Numbers(24), 2, shuffle=True, collate_fn=noisy, **workers)

    whole = job(tmp_path / "whole", build(), steps=40)
    assert in_parts(tmp_path / "parts", build, [2, 3, 12, 27, 40]) == whole


def test_a_subclass_that_reads_in_a_thread_resumes_exactly(tmp_path):
    def build():
        return Prefetching(Numbers(60), 2, shuffle=True)

    assert in_parts(tmp_path / "a", build, [4, 7, 40]) == job(tmp_path / "b", build(), steps=40)


def test_a_subclass_that_only_changes_its_batches_skips_them_unread(tmp_path):
    class Negating(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                read.append(batch)
                yield -batch

    read = []
    in_parts(tmp_path, lambda: Negating(Numbers(60), 2, shuffle=True), [4, 7])
    assert len(read) == 7


@pytest.mark.parametrize(("wrapper", "first"), [(Wrapper, 0), (Offset, 10)])
def test_a_sampler_inside_a_wrapper_hears_of_each_epoch(wrapper, first, tmp_path):
    seen = in_parts(tmp_path, lambda: wrapper(sampled()), [8, 18])
    assert seen == by_hand(sampled(), range(first, first + 3))


def test_timms_loader_that_keeps_its_workers_for_all_epochs(tmp_path):
    kind = pytest.importorskip("timm.data.loader").MultiEpochsDataLoader
    assert in_parts(tmp_path, lambda: sampled(kind), [8, 18]) == by_hand(sampled(), range(3))
