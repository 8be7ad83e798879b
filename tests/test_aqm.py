"""The parts of the neural levels, against simple oracles."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from compressed_replay.checks import DamagedError
from compressed_replay.codecs.aqm import codebooks, model, network, syntax
from compressed_replay.codecs.aqm.decoder import WordDecoder
from compressed_replay.codecs.aqm.entropy import Codes, EntropyCoder
from compressed_replay.codecs.aqm.painter import Painter
from compressed_replay.codecs.aqm.sizes import Size
from compressed_replay.codecs.images import Geometry
from compressed_replay.codecs.patches import PatchGrid
from compressed_replay.kernels import tracks
from compressed_replay.kernels.memory import address_of
from compressed_replay.kernels.parcel import Parcel

from .streams import assert_identical

CASES = [  # A frame's shape, a patch's side, the level, and the numbers of codebooks and words.
    ((3, 20, 24), 4, 1, 3, 256),
    ((21, 18, 3), 4, 2, 2, 40),
    ((17, 19), 3, 1, 1, 700),
    ((5, 16, 16), 8, 1, 2, 2),
]


def random_codec(shape, side, level, n_books, n_words, conv=False):
    """A decoder, and codes of 11 frames that partly repeat the frame before."""
    rng, grid = np.random.default_rng(0), PatchGrid(Geometry(shape, np.dtype(np.uint8), 1.0), side)
    coder = EntropyCoder.untuned(grid, level, n_books, n_words)
    word_shape = 11, *coder._new_frame().words.shape
    words = (rng.integers(n_words, size=word_shape) * (rng.random(word_shape) < 0.6)).astype(np.int16)
    residual = np.rint(rng.standard_cauchy((11, *grid.shape)) / 3).clip(-80, 80).astype(np.int16)
    residual *= rng.random((11, *grid.shape[:2], 1)) < 0.5
    for frame in range(1, 11):
        for array in (words, residual):
            kept = rng.random(array.shape[1:3]) < frame / 10
            array[frame, kept] = array[frame - 1, kept]
    heads = np.array([2, 3, 2, syntax.BARE, 3, syntax.BLANK, 2, 2, 3, 2, 2])
    residual[heads == syntax.BARE] = 0
    codes = Codes(heads, words, residual, residual.any(axis=3))
    table = rng.integers(-60, 60, (n_books, n_words, grid.shape[2] * 4 ** (level - 1)), np.int16)
    table[:, 0] = 0
    sizes = network.layer_sizes(grid.shape[2], 8, 2) if conv else []
    layers = [network.Layer.rounded(rng.normal(0, 0.1, size), rng.normal(0, 0.1, size[1])) for size in sizes]
    painter = Painter(
        grid, level, rng.integers(256, size=grid.shape, dtype=np.uint8), table, layers, 1, np.int16([0, 0, 1, 3])
    )
    return WordDecoder(painter, coder.with_habits_of(codes).with_tables_of(codes, 4)), codes


def requests_for(track, frames):
    requests = np.zeros((len(frames), tracks.REQUEST_COLUMNS), np.int64)
    requests[:, tracks.ADDRESS], requests[:, tracks.FIRST] = address_of(track), frames
    return requests


@pytest.mark.parametrize("case", CASES)
def test_codes_come_back_in_any_order_and_paint_alike_in_both_ways(case):
    decoder, codes = random_codec(*case)
    track, order = decoder.track_of(codes), np.array([9, 2, 2, 3, 10, 0, 6, 7, 4, 1, 8])
    found = decoder.coder.read(requests_for(track, order))
    assert_identical(found.heads, codes.heads[order])
    assert_identical(found.words, codes.words[order])
    assert_identical(found.residual * found.marks[..., None], codes.residual[order])
    expected = decoder.painter.corrected(decoder.painter.predict(codes.words), codes)
    assert_identical(decoder.decode(track), expected.reshape(11, -1))
    assert not expected[5].any()


@pytest.mark.parametrize("case", CASES)
def test_damaged_codes_never_reach_outside_their_arrays(case):
    decoder, codes = random_codec(*case)
    rng, track, n_changed = np.random.default_rng(0), decoder.track_of(codes), 0
    whole = decoder.decode(track)
    for _ in range(60):
        damaged = track.copy()
        damaged[rng.integers(tracks.HEADER_BYTES, len(track), 4)] = rng.integers(256, size=4)
        try:
            n_changed += not np.array_equal(decoder.decode(damaged), whole)
        except DamagedError:
            n_changed += 1
    assert n_changed > 50


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("case", CASES[:2])
def test_a_device_decodes_the_same_pixels(case, precision):
    decoder, codes = random_codec(*case, conv=True)
    track, parcel = decoder.track_of(codes), Parcel(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(parcel.device.type):
            frames, rows = decoder.device_decoder().stage(requests_for(track, np.arange(11)), parcel, None)
            parcel.send()
            assert_identical(frames().cpu().numpy()[rows], decoder.decode(track))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not np.array_equal(
        replace(decoder, painter=replace(decoder.painter, layers=[])).decode(track), decoder.decode(track)
    )


def test_the_fixed_point_network_is_exact_and_near_the_float_one():
    rng = np.random.default_rng(0)
    floats = [
        (rng.normal(0, n_in**-0.5, (n_in, n_out)), rng.normal(0, 0.1, n_out))
        for n_in, n_out in network.layer_sizes(48, 32, 2)
    ]
    layers = [network.Layer.rounded(*layer) for layer in floats]
    patches, background = (
        rng.integers(-255, 256, (2, 5, 6, 48)).astype(np.float32),
        rng.integers(-128, 128, (5, 6, 48)).astype(np.float32),
    )
    found = network.run([layer.in_floats(np, "cpu") for layer in layers], patches, background, np)

    def dense(layer, inputs):
        return np.round(inputs.astype(np.int64) @ layer.weights.astype(np.int64) / 2**layer.shift) + layer.biases

    units = dense(layers[0], np.concatenate([patches, np.broadcast_to(background, patches.shape)], 3))
    for layer in layers[1:-1]:
        padded = np.pad(units.clip(0, 255), [(0, 0), (1, 1), (1, 1), (0, 0)])
        units += dense(layer, np.concatenate([padded[:, y : y + 5, x : x + 6] for y in range(3) for x in range(3)], 3))
    assert np.array_equal(found, dense(layers[-1], units.clip(0, 255)))

    inputs = (torch.tensor(each / network.ONE, dtype=torch.float64) for each in (patches, background))
    trained = model._corrected([tuple(map(torch.tensor, layer)) for layer in floats], *inputs).numpy()
    assert np.abs(trained * network.ONE - patches - found).mean() < 0.03 * np.abs(found).mean()


def test_words_are_chosen_by_error_plus_bits():
    words = np.float32([[[0, 0], [10, 0], [12, 0]]])
    patch, bits = np.float32([[[[11.5, 0]]]]), np.float32([[1, 4, 9]])
    assert [codebooks.choose(patch, words, bits, price).words.item() for price in (0.1, 1, 50)] == [2, 1, 0]
    assert codebooks.choose(patch, words, bits, 1, True, np.int16([[[2]]])).words.item() == 2


@pytest.mark.parametrize("joint", [False, True])
def test_no_gradient_passes_between_levels_unless_joint(joint):
    patches = np.random.default_rng(0).normal(size=(4, 6, 6, 16)).astype(np.float32)
    models = [model.Model(Size(8, 8, 1), levels, 16, True, np.random.default_rng(0)) for levels in (1, 2)]
    for each in models:
        each.update(patches, patches[0], 0.1, False, joint)
    assert np.array_equal(*(each.state()["mean"] for each in models)) != joint
