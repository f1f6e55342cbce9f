"""What is known of SciPy and scikit-learn, whose code reaches too far to be looked into.

Only parts of them are trusted, since other parts draw random numbers or read files. Nothing here
imports either: a function that reaches one has done so already.
"""

import inspect
import sys
import types

SCIKIT_LEARN = ("sklearn._config", "sklearn.decomposition._pca", "sklearn.preprocessing._data")
"""Trusted modules. What they do depends on scikit-learn's configuration too."""

FITTING = frozenset({"fit", "fit_transform", "partial_fit"})
"""These may also use an estimator's callbacks, its random generator, or NumPy's global one."""

RESAMPLING = "scipy.stats._resampling"
"""Given an object of one of its classes as `method=`, a statistical test draws random numbers."""

_STATISTICS = frozenset(
    {
        *("alexandergovern", "bartlett", "boxcox_llf", "chisquare", "circmean", "circstd"),
        *("circvar", "combine_pvalues", "describe", "differential_entropy", "directional_stats"),
        *("entropy", "f_oneway", "friedmanchisquare", "gmean", "gstd", "gzscore", "jarque_bera"),
        *("kruskal", "kstat", "kstatvar", "kurtosis", "kurtosistest", "mode", "normaltest"),
        *("pearsonr", "power_divergence", "sem", "skew", "skewtest", "tmax", "tmean", "tmin"),
        *("trim_mean", "tsem", "tstd", "ttest_1samp", "ttest_ind", "ttest_ind_from_stats"),
        *("ttest_rel", "tvar", "variation", "yeojohnson_llf", "zmap", "zscore"),
    }
)


def is_pure_function(function: types.FunctionType) -> bool:
    """Whether it is one of SciPy's public functions that depend only on their arguments."""
    name = function.__name__
    if not str(function.__globals__.get("__name__")).startswith("scipy."):
        return False
    if name in _STATISTICS and _exports("scipy.stats", name, function):
        return "random_state" not in inspect.signature(function).parameters  # As in older SciPy.
    return _exports("scipy.special", name, function)


def is_transform(value: object) -> bool:
    """Whether it is one of `scipy.fft`'s, which are objects that hand each call to a backend."""
    return type(value).__name__ == "_Function" and _exports(
        "scipy.fft", getattr(value, "__name__", ""), value
    )


def _exports(module: str, name: str, value: object) -> bool:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name) is value


def fft_backends(transform: object) -> object:
    return sys.modules["scipy._lib.uarray"].get_state()._pickle()


def configuration(estimator: object) -> object:
    return sys.modules["sklearn"].get_config()
