"""SciPy, scikit-learn and array-api-extra on buffers, against the same calls on arrays."""

import numpy as np
import pytest

import millstream as ms
from support.arrays import assert_close, quiet

scipy = pytest.importorskip("scipy")
sklearn = pytest.importorskip("sklearn")
xpx = pytest.importorskip("array_api_extra")

from scipy import fft, special, stats  # noqa: E402, F401
from sklearn.decomposition import PCA  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402

pytestmark = quiet


def draw(seed):
    random = np.random.default_rng(seed)
    return [random.uniform(0.1, 0.9, shape) for shape in (30, 30, (30, 4))]


SCALER = StandardScaler().fit(draw(0)[2])


def each(template, names):
    return [template.format(name) for name in names.split()]


CALLS = [
    *each("special.{}(x)", "erf expit gammaln i0e ndtri psi sinc softmax log_softmax logsumexp"),
    *each("special.{}(x + 1, y)", "chdtrc gammainc rel_entr stdtr xlogy zeta"),
    "special.betainc(2, x, y), special.multigammaln(x + 3, 2), special.polygamma(2, x)",
    "special.ndtr(x[x > 0.5].astype('f')), scipy.special.gamma(m.T)",
    *each("fft.{}(m)", "fft ifft rfft irfft hfft ihfft fft2 irfft2 rfftn hfftn fftshift"),
    "fft.fftn(m, s=(3, 8)), fft.fht(x, 0.1, 1.0), fft.rfftfreq(8, xp=x.__array_namespace__())",
    *each(
        "stats.{}(m)",
        """chisquare circmean combine_pvalues describe differential_entropy entropy gmean gstd
        jarque_bera kstat kurtosis normaltest sem skew variation zscore""",
    ),
    *each("stats.{}(x, y)", "bartlett f_oneway kruskal pearsonr ttest_ind ttest_rel zmap"),
    "stats.ttest_1samp(m, 0.5).confidence_interval(), stats.tmean(x, (0.2, 0.8)), stats.mode(x)",
    "xpx.at(x, x > 0.5).add(1.0, copy=True), xpx.cov(m.T), xpx.kron(m, m), xpx.pad(m, 1)",
    "xpx.apply_where(x > 0.5, (x, y), lambda a, b: a / b, fill_value=0.0), xpx.isclose(x, y)",
    "xpx.nunique(x > 0.5), xpx.one_hot(m.argmax(1), 4), xpx.lazy_apply(lambda a: a + 1, x)",
    "PCA(2, svd_solver='full').fit_transform(m)",
    "PCA(2, svd_solver='covariance_eigh', whiten=True).fit(m).transform(m)",
    "(pca := PCA(3).fit(m)).inverse_transform(pca.transform(m)), pca.explained_variance_ratio_",
    "PCA(2, svd_solver='randomized', power_iteration_normalizer='QR', random_state=0)"
    ".fit_transform(m)",
    "SCALER.transform(m), SCALER.inverse_transform(m)",
]


@pytest.fixture(autouse=True)
def dispatch():
    with sklearn.config_context(array_api_dispatch=True, assume_finite=True):
        yield


@pytest.fixture
async def m(cases):
    return cases.stream.upload(draw(0)[2])


async def assert_same(found, expected):
    if isinstance(expected, tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            await assert_same(*pair)
    else:
        assert_close(await found.numpy(), np.asarray(expected), ulps=1000)


@pytest.mark.parametrize("code", CALLS)
async def test_a_call_gives_what_it_does_on_arrays_and_is_recorded_once(cases, code):
    function = eval(f"lambda x, y, m: ({code})", globals())
    graph = ms.graph(function)
    for seed, run in enumerate([function, graph, graph]):
        await assert_same(run(*map(cases.stream.upload, draw(seed))), function(*draw(seed)))
    assert graph.recordings == 1


async def test_what_needs_values_is_refused_and_runs_as_a_task_or_a_kernel(cases, m):
    array = await m.numpy()
    for function in (stats.rankdata, fft.dct, lambda m: StandardScaler().fit_transform(m)):
        with pytest.raises(ms.DTypeError, match=r"await buffer\.numpy"):
            function(m)
        with pytest.raises(ms.DTypeError, match=r"ms\.kernel"):
            ms.graph(function)(m)
        kernel = ms.kernel(function)
        await assert_same(ms.graph(lambda m, kernel=kernel: kernel(m))(m), function(array))

    scaler = await cases.stream.run(StandardScaler().fit, m)
    await assert_same(scaler.transform(m), StandardScaler().fit_transform(array))


async def test_special_has_only_elementwise_functions(m):
    found = m.__array_namespace__().special
    assert found.gamma is found.gamma
    assert not any(hasattr(found, name) for name in ("softmax", "missing", "__path__"))


async def test_a_graph_follows_an_estimator_and_the_configuration(m):
    pca = PCA(2).fit(m)
    graph = ms.graph(lambda m: pca.transform(m))
    for change, recordings in [
        (lambda: None, 1),
        (np.random.random, 1),  # Only fitting could draw from it.
        (lambda: pca.set_params(whiten=True), 2),
        (lambda: pca.fit(m * m), 3),
    ]:
        change()
        await assert_same(graph(m), await pca.transform(m).numpy())
        assert graph.recordings == recordings
    with sklearn.config_context(assume_finite=False), pytest.raises(ms.DTypeError):
        graph(m)


async def test_a_graph_may_set_the_configuration_and_fit_an_estimator_that_it_captures(m):
    @ms.graph
    def project(m):
        with sklearn.config_context(assume_finite=True):
            return PCA(2).fit_transform(m)

    with sklearn.config_context(assume_finite=False):
        project(m), project(m)
    assert project.recordings == 1

    pca = PCA(2)
    fit = ms.graph(lambda m: pca.fit_transform(m))
    for data in (m, m * m, m + 1):
        fit(data)
        await assert_same(pca.mean_, (await data.numpy()).mean(0))


async def test_what_draws_random_numbers_is_recorded_at_every_call(m):
    x, y, _ = draw(0)
    method = stats.PermutationMethod(n_resamples=9)
    options = {"svd_solver": "randomized", "power_iteration_normalizer": "QR"}
    seeded = PCA(1, random_state=np.random.RandomState(0), **options)
    for function in [
        lambda m: m + stats.pearsonr(x, y, method=method).pvalue,
        lambda m: m + stats.norm.rvs(),
        lambda m: PCA(1, **options).fit_transform(m),
        lambda m: PCA(1, **options, random_state=seeded.random_state).fit_transform(m),
    ]:
        graph = ms.graph(function)
        for _ in range(3):
            graph(m)
        assert graph.recordings == 3


async def test_a_graph_follows_the_backend_of_the_transforms(m):
    class Negating:
        __ua_domain__ = "numpy.scipy.fft"

        @staticmethod
        def __ua_function__(method, args, keywords):
            return -args[0]

    graph = ms.graph(lambda m: fft.fft(m))
    graph(m)
    with fft.set_backend(Negating):
        await assert_same(graph(m), -await m.numpy())
