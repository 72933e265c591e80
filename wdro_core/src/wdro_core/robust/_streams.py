"""Seeds for private random streams."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

import torch

from wdro_core.errors import InputError

SEED_BYTES = 6  # a float64 holds such a seed exactly


def derive(*parts: object) -> int:
    """Return a seed that depends on these parts and on nothing else."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=SEED_BYTES).digest()
    return int.from_bytes(digest)


def checked_seed(seed: object) -> int:
    """Return the user's seed, or one from the operating system for None."""
    if seed is None:
        return secrets.randbits(8 * SEED_BYTES)
    if not isinstance(seed, Integral):
        raise InputError(f"seed must be a whole number or None, not {seed!r}.")
    return int(seed)


def generator(seed: int, device: torch.device) -> torch.Generator:
    """Return a fresh stream on the device."""
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)


@contextmanager
def lent_stream(seed: int) -> Iterator[None]:
    """Stand a seeded stream in for torch's default ones, which come back as they were.

    `torch.distributions` takes no generator, so this is the only way to give it a private stream.
    """
    streams = [torch.default_generator, *torch.cuda.default_generators]
    states = [stream.get_state() for stream in streams]
    try:
        for stream in streams:
            stream.manual_seed(seed)
        yield
    finally:
        for stream, state in zip(streams, states, strict=True):
            stream.set_state(state)
