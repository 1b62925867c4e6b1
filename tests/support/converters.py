"""Other libraries' converters, for tests on files that we didn't write."""

import warnings

import onnx
import pytest


def save_as_onnx(estimator, x, path, options=None):
    reason = "skl2onnx 1.20 can't be imported beside scikit-learn 1.10"
    skl2onnx = pytest.importorskip("skl2onnx", reason=reason, exc_type=ImportError)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(skl2onnx.to_onnx(estimator, x[:1], options=options or None), path)
    return path
