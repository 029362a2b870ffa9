"""Ways to spoil numbers, lists, arrays and bytes. `rng` is a `random.Random`."""

import math

import numpy as np

EDGES = [2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63), 255, 1000, 65536]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 1e-9, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan]
DTYPES = ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "?"]


def seed_for(seeds, number):
    """Neighbouring cases share a seed, and so most of their kernels."""
    return seeds[number // 20 % len(seeds)]


def integer(rng, old, bits=64):
    new = rng.choice([old + 1, old - 1, -old, 2 * old, 0, 1, -1, rng.randint(-5, 9), *[None] * 3])
    new = rng.choice(EDGES) if new is None else new
    return (new + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def number(rng, old, bits=64):
    return rng.choice(FLOATS) if isinstance(old, float) else integer(rng, int(old), bits)


def listed(rng, old, change):
    """With an item changed, dropped, repeated or moved, or with all of them changed."""
    items = list(old)
    if not items:
        return [change(1)]
    at, way = rng.randrange(len(items)), rng.randrange(10)
    if way < 5:
        items[at] = change(items[at])
    elif way == 5:
        del items[at : rng.choice([at + 1, None])]
    elif way == 6:
        items[at:at] = [items[at]] * rng.choice([1, 1, 1, 2, 70])
    elif way == 7:
        rng.shuffle(items)
    else:
        items = [change(items[at])] * len(items)
    return items


def values(rng, array):
    """The same dtype and shape, with some extreme elements."""
    array = np.array(array)
    if array.size and array.dtype.kind in "iuf":
        flat = array.reshape(-1)
        at = rng.choice([rng.randrange(array.size)] * 3 + [slice(None)])
        with np.errstate(all="ignore"):
            flat[at] = np.array(number(rng, flat[0].item())).astype(array.dtype)
    return array


def shape(rng, array):
    def resized(size):
        return rng.choice([0, 0, 1, 1, 2, size + 1, max(size - 1, 0), 2 * size, 17, 67])

    sizes = listed(rng, array.shape, resized)[:64]
    if math.prod(max(size, 1) for size in sizes) > 1 << 16:
        return array
    return np.resize(array, sizes) if array.size else np.zeros(sizes, array.dtype)


def tensor(rng, array):
    way = rng.randrange(10)
    if way < 2 and array.dtype.kind in "iufb":
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(DTYPES))
    return shape(rng, array) if way < 6 else values(rng, array)


def content(rng, old):
    data = bytearray(old)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, way = rng.randrange(len(data) or 1), rng.randrange(12)
        if way == 0:
            del data[at : rng.choice([at + 1, at + 4, None])]
        elif way == 1:
            data[at:at] = data[rng.randrange(len(data) or 1) :][:8]
        elif way < 5:
            data[at & ~3 : (at & ~3) + 4] = integer(rng, 4, 32).to_bytes(4, "little", signed=True)
        elif data:
            data[at] = rng.choice([0, 1, 255, data[at] ^ 1 << rng.randrange(8)])
    return bytes(data)
