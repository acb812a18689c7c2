"""Small random changes to JSON, arrays, Protocol Buffers and bytes. Each returns a few words on what it did."""

import copy
import math
import struct

import numpy as np

CANARY = "ferrule_canary"
"""In every text that would be code, if anything ran it."""
INTEGERS = [0, 1, -1, 2, 3, -3, 5, 64, 1000, 10**5, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, -1.0, 1e-30, 1e30, math.inf, math.nan]
TEXTS = ["", "a\0\n\"'", CANARY, f"{CANARY}.run", f"__import__('{CANARY}')", "__class__", "." * 1000, "int8", "bool"]
STRUCTURES = [None, True, False, [], {}, [[]], [1] * 100, 10**30, "\ud800", {"float": "nan"}, {"sum": [[-1, "batch"]]}]


def _places(data, path=()):
    items = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, item in items:
        yield data, key, (*path, key)
        yield from _places(item, (*path, key))


def _other_number(random, number):
    if isinstance(number, float):
        return random.choice(FLOATS)
    return random.choice(INTEGERS) if random.random() < 0.6 else number + random.choice([-1, 1])


def mutate_json(random, data):
    """Each kind of place is as likely as any other, however many of it there are."""
    kinds = {}
    for place in _places(data):
        kinds.setdefault(tuple(key for key in place[2] if isinstance(key, str)), []).append(place)
    alike = random.choice(list(kinds.values()))
    (holder, key, path), lot = random.choice(alike), random.random()
    if lot < 0.1:
        del holder[key]
        return f"removed {path}"
    if lot < 0.2 and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(holder[key]))
        return f"repeated {path}"
    if lot < 0.35:
        other, place, _ = random.choice(alike)
        holder[key] = copy.deepcopy(other[place])
    elif lot < 0.8 and type(holder[key]) in (int, float):
        holder[key] = _other_number(random, holder[key])
    else:
        holder[key] = copy.deepcopy(random.choice(random.choice([INTEGERS, FLOATS, TEXTS, STRUCTURES])))
    return f"{path} = {holder[key]!a:.80}"


def mutated_array(random, x):
    return random.choice(
        [
            lambda: x[None],
            lambda: x.reshape(-1),
            lambda: x.reshape(-1)[:1],
            lambda: np.atleast_1d(x)[1:],
            lambda: np.atleast_1d(x)[..., 1:],
            lambda: np.hstack([x, x]),
            lambda: x.T,
            lambda: x.astype(random.choice(["bool", "int8", "uint64", "float16", "float64", "complex64"])),
            lambda: np.full(x.shape, random.choice(INTEGERS)).astype(x.dtype),
        ]
    )().copy()


def _fields(message, path=()):
    for field, value in message.ListFields():
        here = (*path, field.name)
        yield message, field, here
        if field.message_type:
            for number, item in enumerate(value) if field.is_repeated else [(0, value)]:
                yield from _fields(item, (*here, number))


def mutate_message(random, message):
    places = list(_fields(message))
    # Attributes, shapes and the values of small tensors decide most.
    telling = [place for place in places if place[1].name in ("i", "ints", "f", "raw_data", "dim_value", "input")]
    holder, field, path = random.choice(telling if telling and random.random() < 0.7 else places)
    old = getattr(holder, field.name)

    def changed(value):
        if isinstance(value, str):
            names = [getattr(x, f.name) for x, f, _ in places if f.name in ("name", "op_type", "ref_attr_name")]
            return random.choice(random.choice([names, names, TEXTS]))
        if isinstance(value, bytes):
            return mutated_bytes(random, value, step=8)[0] if len(value) >= 8 else random.choice(TEXTS).encode()
        return _other_number(random, value)

    try:
        if not field.is_repeated:
            if field.message_type or random.random() < 0.1:
                holder.ClearField(field.name)
            else:
                setattr(holder, field.name, changed(old))
        elif (lot := random.random()) < (0.5 if field.message_type else 0.15):
            del old[random.randrange(len(old))]
        elif lot < 0.3 or field.message_type:
            old.append(random.choice(old))
        else:
            old[random.randrange(len(old))] = changed(random.choice(old))
    except ValueError:  # The field cannot hold that.
        return mutate_message(random, message)
    return f"{path} = {getattr(holder, field.name)!a:.80}"


def mutated_bytes(random, data, within=math.inf, step=1):
    """`data` with a number written somewhere `within` its first bytes."""
    place = random.randrange(0, min(len(data), within), step)
    new = struct.pack("<q", random.choice(INTEGERS))[: step if step > 1 else random.choice([1, 4, 8])]
    return (data[:place] + new + data[place + len(new) :])[: len(data)], f"bytes from {place} = {new.hex()}"
