"""S3, on a moto server on loopback."""

import pytest

import evtrain
from evtrain import CheckpointError
from evtrain.checkpoint.storage import Folder
from evtrain.cli import main
from evtrain_plugins import Checkpoint
from tests.helpers import Net, assert_same, plain_loop, quiet, shuffled
from tests.s3 import client

pytestmark = pytest.mark.cpu


@pytest.fixture
def endpoint(server):
    yield server.endpoint
    server.reset()


@pytest.mark.ranks(1, 2)
def test_a_run_resumes_from_a_bucket(world_size, endpoint, tmp_path):
    url = f"s3://bucket/run-{world_size}"
    with client(endpoint):
        for seed, limit in enumerate([{"steps": 3}, {"epochs": 1}]):
            packs = [Checkpoint(url, every=2, keep=1), *["fsdp"][: world_size - 1]]
            (trainer := quiet(Net(seed), packs=packs)).fit(shuffled(), **limit)
        assert_same(trainer, plain_loop(Net(), shuffled(), window=world_size))
        if evtrain.world().rank == 0:
            assert len(Folder(url).listing()) == 1
            assert main(["checkpoint", "verify", url]) == 0
            assert main(["checkpoint", "export", url, f"{url}-export/model.safetensors"]) == 0


def test_a_missing_bucket_or_an_unknown_scheme_is_named(endpoint):
    with pytest.raises(CheckpointError, match="s3://absent/run"):
        quiet(Net(), packs=[Checkpoint("s3://absent/run")]).fit(shuffled())
    with pytest.raises(CheckpointError, match="Cannot reach nosuch://run"):
        Checkpoint("nosuch://run")


@pytest.mark.parametrize("place", ["s3://bucket/replaced", "memory://replaced", None])
def test_a_failed_write_leaves_the_good_file(place, endpoint, tmp_path):
    folder = Folder(place or tmp_path)
    with folder.replacing("file") as file:
        file.write(b"good")
    with pytest.raises(KeyboardInterrupt), folder.replacing("file") as file:  # noqa: PT012
        file.write(b"half")
        raise KeyboardInterrupt
    assert (folder.read("file"), list(folder.listing())) == (b"good", ["file"])
