"""Numerical programs in plain NumPy, each with a function that makes its arguments.

Half work on large arrays, and half take thousands of steps on rows, columns and elements. A third
group selects by masks. Each returns its result or leaves it in its arguments.
"""

import numpy as np

LARGE, STEPWISE, SELECTING = {}, {}, {}


def program(group, make):
    def add(function):
        group[function] = lambda: make(np.random.default_rng(0))
        return function

    return add


def uniform(*shapes, dtype="float64"):
    return lambda random: [random.random(shape, dtype) for shape in shapes]


def positive_definite(side):
    def make(random):
        root = random.random((side, side))
        return [root @ root.T + side * np.eye(side)]

    return make


@program(LARGE, uniform((700, 700), (700, 700)))
def diffusion(u, v):
    for _ in range(4):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[1:-1, 1:-1] = 0.25 * (v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:])


@program(LARGE, uniform((70, 70, 70), (70, 70, 70)))
def wave(now, before):
    for _ in range(5):
        middle = now[1:-1, 1:-1, 1:-1]
        curvature = (
            (now[2:, 1:-1, 1:-1] - 2.0 * middle + now[:-2, 1:-1, 1:-1])
            + (now[1:-1, 2:, 1:-1] - 2.0 * middle + now[1:-1, :-2, 1:-1])
            + (now[1:-1, 1:-1, 2:] - 2.0 * middle + now[1:-1, 1:-1, :-2])
        )
        before[1:-1, 1:-1, 1:-1] = 2.0 * middle - before[1:-1, 1:-1, 1:-1] + 0.1 * curvature
        now, before = before, now


@program(LARGE, uniform((400, 500), (400, 500), (400, 500)))
def maxwell(ex, ey, hz):
    for _ in range(10):
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@program(LARGE, uniform((64, 256, 256), dtype="float32"))
def softmax(x):
    scaled = np.exp(x - np.max(x, axis=2).reshape(64, 256, 1))
    return scaled / np.sum(scaled, axis=2).reshape(64, 256, 1)


@program(LARGE, uniform(300_000, 300_000, 300_000, 300_000))
def great_circles(north, east, other_north, other_east):
    across = np.cos(north) * np.cos(other_north) * np.sin((other_east - east) / 2) ** 2
    share = np.sin((other_north - north) / 2) ** 2 + across
    return 2 * 6371.0 * np.arcsin(np.sqrt(share))


@program(LARGE, uniform((600, 3), 600))
def gravity(places, masses):
    for _ in range(2):
        x, y, z = places[:, 0:1], places[:, 1:2], places[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        squared = dx**2 + dy**2 + dz**2 + 0.01
        pull = 1.0 / (squared * np.sqrt(squared))
        places[:, 0] += 1e-6 * ((dx * pull) @ masses)
        places[:, 1] += 1e-6 * ((dy * pull) @ masses)
        places[:, 2] += 1e-6 * ((dz * pull) @ masses)


@program(LARGE, uniform((8000, 100), 8000, 100))
def logistic_regression(features, labels, weights):
    centred = features - features.sum(axis=0) / len(features)
    scaled = centred / np.sqrt((centred * centred).sum(axis=0) / len(features))
    for _ in range(10):
        chance = 1.0 / (1.0 + np.exp(-(scaled @ weights)))
        weights -= 1e-5 * (scaled.T @ (chance - labels))


@program(LARGE, lambda random: [random.random(1 << 16) + 0j, -1j * np.pi * np.arange(1 << 15)])
def fourier(signal, angles):
    spectra = signal.reshape(1, len(signal))
    while len(spectra) < len(signal):
        rows, half = len(spectra), spectra.shape[1] // 2
        turned = np.exp(angles[:rows] / rows).reshape(rows, 1) * spectra[:, half:]
        spectra = np.concatenate((spectra[:, :half] + turned, spectra[:, :half] - turned))
    return spectra


@program(STEPWISE, positive_definite(110))
def cholesky(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@program(STEPWISE, positive_definite(80))
def lower_and_upper(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]


@program(
    STEPWISE, lambda random: [random.random((2500, 2500)) + 2500 * np.eye(2500), np.ones(2500)]
)
def substitution(lower, x):
    for row in range(len(x)):
        x[row] = (x[row] - lower[row, :row] @ x[:row]) / lower[row, row]


@program(STEPWISE, uniform((70, 70), (70, 50)))
def rank_update(c, a):
    for i in range(len(c)):
        c[i, : i + 1] *= 0.5
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]


@program(STEPWISE, uniform((200, 60), (200, 60), (60, 60)))
def gram_schmidt(a, q, r):
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.sum(a[:, k] ** 2))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]


@program(STEPWISE, uniform((100, 1000), (100, 1000), (100, 1000)))
def tridiagonal(side, middle, x):
    middle += 4.0
    for j in range(1, x.shape[1]):
        ratio = side[:, j] / middle[:, j - 1]
        middle[:, j] -= ratio * side[:, j - 1]
        x[:, j] -= ratio * x[:, j - 1]
    x[:, -1] /= middle[:, -1]
    for j in range(x.shape[1] - 2, -1, -1):
        x[:, j] = (x[:, j] - side[:, j] * x[:, j + 1]) / middle[:, j]


@program(STEPWISE, lambda random: [0.5 ** np.arange(1000.0) + 1e-3, np.zeros(999)])
def autoregression(lags, weights):
    error = lags[0]
    for k in range(len(weights)):
        step = (lags[k + 1] - np.dot(weights[:k], np.flip(lags[1 : k + 1]))) / error
        weights[:k] -= step * np.flip(weights[:k])
        weights[k] = step
        error *= 1.0 - step * step


@program(STEPWISE, uniform((100, 100)))
def relaxation(u):
    for i in range(1, len(u) - 1):
        u[i, 1:-1] = u[i - 1, 1:-1] + u[i + 1, 1:-1] + u[i, 2:]
        for j in range(1, len(u) - 1):
            u[i, j] = (u[i, j] + u[i, j - 1]) / 4.0


def plane(random):
    points = np.add.outer(1j * np.linspace(-1.2, 1.2, 200), np.linspace(-2, 0.5, 200)).ravel()
    return [points, np.zeros_like(points), np.zeros(points.shape, int)]


@program(SELECTING, plane)
def mandelbrot(points, orbits, counts):
    for turn in range(60):
        near = np.abs(orbits) < 2.0
        counts[near] = turn
        orbits[near] = orbits[near] ** 2 + points[near]


@program(SELECTING, uniform(100_000, 100_000, 100))
def ring_averages(values, radii, averages):
    width = radii.max() / len(averages)
    for ring in range(len(averages)):
        averages[ring] = values[(ring * width <= radii) & (radii < (ring + 1) * width)].mean()


@program(SELECTING, uniform((1500, 60), 1500))
def tail_energies(rows, energies):
    for at in range(len(rows)):
        tail = rows[at][rows[at] > 0.5]
        energies[at] = (tail * tail).sum()
