"""Label Studio's run-length code."""

import random

import numpy as np
import pytest

from upsnet.data.formats.brush import decode_brush, encode_brush
from upsnet.data.shapes import BadShape


def slow_encode(alpha, rng):
    """Blocks of both kinds and of any length, which need not end where a pixel does. The colour is noise."""
    values = [value for a in alpha.ravel().tolist() for value in (a, rng.choice([a, 9]), a, a)]
    bits, at = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}", 0
    while at < len(values):
        block = values[at : at + rng.randint(1, 8)]
        repeats, choice = len(set(block)) == 1, rng.randrange(4)
        bits += f"{repeats:b}{choice:02b}{len(block) - 1:0{(3, 4, 8, 16)[choice]}b}"
        bits += "".join(f"{value:08b}" for value in (block[:1] if repeats else block))
        at += len(block)
    return [int(bits[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(bits), 8)]


@pytest.mark.parametrize("opaque", [255, 153, 1])
def test_soft_edges_count_from_half_the_opacity(opaque):
    for seed in range(10):
        alpha = np.random.default_rng(seed).choice([0, opaque // 3, opaque - opaque // 3, opaque], (7, 9))
        assert np.array_equal(decode_brush(slow_encode(alpha, random.Random(seed)), 7, 9), alpha > opaque // 3)


@pytest.mark.parametrize("fraction", [0, 1e-4, 0.5, 1])
def test_round_trip(fraction):
    mask = np.random.default_rng(0).random((150, 231)) < fraction  # with runs longer than one block can hold
    assert np.array_equal(decode_brush(encode_brush(mask), 150, 231), mask)


@pytest.mark.parametrize("rle", [None, 10**12, "abc", [], [300], [0.5], encode_brush(np.eye(4))[:-2], [255] * 40])
def test_damage_is_named(rle):
    with pytest.raises(BadShape, match="brush mask"):
        decode_brush(rle, 4, 4)


@pytest.mark.parametrize("kind", [float, str])
def test_numbers_that_a_script_has_rewritten(kind):
    assert np.array_equal(decode_brush([kind(n) for n in encode_brush(np.eye(4))], 4, 4), np.eye(4))
