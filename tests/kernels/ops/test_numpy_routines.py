"""Routines that were written for arrays give the same on buffers, eagerly and as graphs."""

import numpy as np
import pytest

import millstream as ms
from support import conformance
from support.arrays import assert_close
from support.settings import SETTINGS


def k_means(points):
    centres = points[:3].copy()
    for _ in range(3):
        distances = np.linalg.norm(points[:, None] - centres, axis=-1)
        labels = np.argmin(distances, axis=1)
        sums = np.zeros_like(centres)
        np.add.at(sums, labels, points)
        counts = np.sum(labels[:, None] == np.arange(3), axis=0)[:, None]
        np.divide(sums, counts, out=centres, where=counts > 0)
    return centres, labels


def k_means_by_masks(points):
    centres = points[:3]
    for _ in range(2):
        labels = ((points[:, np.newaxis, :] - centres[np.newaxis]) ** 2).sum(axis=2).argmin(axis=1)
        centres = np.vstack([points[labels == k].mean(axis=0) for k in range(3)])
    return centres


def spectrogram(points):
    signal = np.pad(np.ravel(points), 8, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(signal, 16)[::8]
    spectrum = np.fft.rfft(frames * np.hanning(16), axis=-1)
    power = spectrum.real**2 + np.imag(spectrum) ** 2
    return 10 * np.log10(np.maximum(power, 1e-10)).T


def low_pass(points):
    spectrum = np.fft.fftshift(np.fft.fft(points[:, 0]))
    spectrum[np.abs(np.fft.fftshift(np.fft.fftfreq(len(points)))) > 0.2] = 0
    spectrum.imag *= 0.5
    smooth = np.real(np.fft.ifft(np.fft.ifftshift(spectrum)))
    smooth /= np.max(np.abs(smooth), initial=1e-9)
    return smooth


def principal_components(points):
    centred = points - np.mean(points, axis=0, keepdims=True)
    found = np.linalg.eigh(np.cov(centred, rowvar=False))
    order = np.argsort(found.eigenvalues)[::-1]
    u, s, vh = np.linalg.svd(centred, full_matrices=False)
    return np.abs(centred.dot(found.eigenvectors[:, order[:2]])), u @ np.diag(s) @ vh


def least_squares(points):
    design, target = np.column_stack([np.ones(len(points)), points[:, 1:]]), points[:, 0]
    gram = design.T @ design + 1e-3 * np.eye(np.shape(design)[1])
    weights = np.linalg.solve(gram, np.dot(design.T, target))
    root = np.linalg.cholesky(gram)
    return weights, np.allclose(root @ root.mT, gram), np.trace(np.linalg.inv(gram))


def heat(points):
    field = np.outer(points[:, 0], points[:8, 1])
    for _ in range(3):
        around = np.roll(field, 1, 0) + np.roll(field, -1, 0) + np.flip(field, axis=1)
        field[1:-1, 1:-1] += 0.1 * (around - 3 * field)[1:-1, 1:-1]
    return np.diff(field, axis=0, prepend=0)


def attention(points):
    queries, keys = np.split(np.moveaxis(np.reshape(points, (2, -1, 4)), 0, 1), 2, axis=-1)
    scores = np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(queries.shape[-1])
    scores = np.where(np.tril(np.ones_like(scores)) > 0, scores, -np.inf)
    weights = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
    return np.tensordot(weights, keys, axes=([2], [0]))


def drawdown(points):
    prices = np.cumprod(1 + np.clip(points[:, 0], a_min=-2, a_max=2) / 10)
    return 1 - prices / np.maximum.accumulate(prices), np.subtract.outer(prices, prices)


ROUTINES = [
    *(k_means, k_means_by_masks, spectrogram, low_pass, principal_components, least_squares),
    *(heat, attention, drawdown),
]


@pytest.mark.parametrize("routine", ROUTINES, ids=lambda routine: routine.__name__)
@conformance(settings=[each for each in SETTINGS if each.loop == "trio" or each.fake_gpu])
async def test_a_routine_runs_unchanged(device, routine):
    graph = ms.graph(routine)
    for seed, run in enumerate([routine, graph, graph]):
        points = np.random.default_rng(seed).normal(size=(24, 4))
        expected, found = routine(points), run(device.default_stream.upload(points))
        if not isinstance(expected, tuple):
            expected, found = [expected], [found]
        for buffer, values in zip(found, expected, strict=True):
            assert_close(await buffer.numpy(), np.asarray(values), ulps=10_000)
