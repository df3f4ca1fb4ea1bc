"""Seeding the random generators, and snapshots of them as plain data."""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from evtrain.errors import require_count

RandomState = dict[str, Any]
GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)

# What `seed` was last given, until the ranks have each taken a seed of their own from it.
_shared_seed: list[int] = []


def seed(value: int) -> None:
    """Seed the generators of Python, NumPy and torch. Call it before you build the model.

    All ranks then build the same weights and split their data alike. From a trainer's next use on,
    each data-parallel rank draws numbers of its own, for dropout and augmentation.
    """
    value = int(value) if isinstance(value, numpy.integer) else value
    require_count("The seed", value, least=0)
    seed_all(value % 2**64)
    torch.manual_seed(value % 2**64)  # on every device
    _shared_seed[:] = [value]


def seed_each_rank(data_rank: int, device: torch.device) -> None:
    """After `seed`, give each data-parallel rank its own seed. Rank 0 keeps a single process's."""
    if _shared_seed:
        sequence = numpy.random.SeedSequence(_shared_seed.pop(), spawn_key=[data_rank])
        if data_rank:
            seed_all(int(sequence.generate_state(1, numpy.uint64)[0]), device)


def capture(device: torch.device | None = None) -> RandomState:
    """The global generators of Python, NumPy and torch, and that of one device."""
    state = {
        "python": random.getstate(),
        "numpy": numpy.random.get_state(legacy=False),
        "cpu": torch.get_rng_state().numpy(),
    }
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


def digest(device: torch.device | None = None) -> int:
    """A checksum of what `capture` would give."""
    state = capture(device)
    python, legacy = state.pop("python"), state.pop("numpy")["state"]
    total = hash((python[1], legacy.get("pos", 0))) % 2**32
    for array in (legacy.get("key", b""), *state.values()):
        total = zlib.crc32(array, total)
    return total


def restore(
    state: Mapping[str, Any], device: torch.device | None = None, now: RandomState | None = None
) -> None:
    """Go back to a `capture`. Given the state `now`, it skips NumPy's slow setter if it can."""
    random.setstate(state["python"])
    if now is None or not _equal(state["numpy"], now["numpy"]):
        numpy.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["cpu"].copy()))
    if device is not None and device.type != "cpu" and device.type in state:
        on_device = torch.from_numpy(state[device.type].copy())
        torch.get_device_module(device).set_rng_state(on_device, device)


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that torch's operations on this device draw from."""
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    index = module.current_device() if device.index is None else device.index
    generator: torch.Generator = module.default_generators[index]
    return generator


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def random_state_kept(device: torch.device | None = None) -> Iterator[None]:
    """Whatever is drawn inside leaves the global generators as they were."""
    before = capture(device)
    try:
        yield
    finally:
        restore(before, device)


def moved_generators(device: torch.device, own: Mapping[str, Any]) -> Callable[[], list[str]]:
    """A function that names the generators, other than the device's, that have drawn since."""
    names = {"python": "Python's", "numpy": "NumPy's", "cpu": "torch's CPU"}

    def states() -> RandomState:
        shared = {f"{names[k]} generator": v for k, v in capture().items() if k != device.type}
        return shared | {name: state_of(generator) for name, generator in own.items()}

    before = states()
    return lambda: [name for name, state in states().items() if not _equal(state, before[name])]


class Fork:
    """A copy of the global generators, which no draw made outside it can move."""

    def __init__(self, state: RandomState | None = None, origin: RandomState | None = None) -> None:
        self.state = state or capture()
        self.origin = origin if state else self.state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outside = capture()
        restore(self.state, now=outside)
        try:
            yield
        except BaseException:
            restore(outside)
            raise
        self.state = capture()
        restore(outside, now=self.state)

    def rejoin(self) -> None:
        """Move the global generators past what was drawn here, or the next fork would repeat it."""
        if (origin := self.origin) is None:
            return
        # Only once, though a rank whose data has ended may be resumed before the epoch ends.
        joined, self.origin = capture(), None
        restore(self.state)
        seed = random.getrandbits(31) ^ numpy.random.randint(2**31)
        seed_all(seed ^ int(torch.randint(2**31, (), device="cpu")))
        for name, fresh in capture().items():
            if not _equal(self.state[name], origin[name]):
                # If nothing else has drawn from it, it ends just where a plain loop's does.
                joined[name] = self.state[name] if _equal(joined[name], origin[name]) else fresh
        restore(joined)


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict):
        return all(_equal(value, theirs[key]) for key, value in ours.items())
    if isinstance(ours, tuple) and len(ours) < 8:  # as from a RandomState, with an array inside
        return all(map(_equal, ours, theirs))
    return numpy.array_equal(ours, theirs) if isinstance(ours, numpy.ndarray) else ours == theirs


def state_of(generator: Any) -> Any:
    """The state of any of the `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "setstate", None) or generator.set_state)(state)
