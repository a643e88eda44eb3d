"""pandas, scikit-learn and Dask."""

import dask
import numpy as np
import pandas as pd
import sklearn
from pools import Pool, show
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

FRAME = pd.DataFrame({"key": ["a", "b", "a"], "x": [1.0, 2.0, 3.0], "day": pd.date_range("2020", periods=3)})
LIMIT, WEIGHT = 1.5, 0
X, Y = np.arange(8.0).reshape(4, 2), np.arange(4.0)


class Shift(TransformerMixin, BaseEstimator):
    def __init__(self, by=1):
        self.by = by

    def fit(self, x, y=None, sample_weight=None):
        self.mean_ = x.mean()
        return self

    def transform(self, x):
        return x - self.mean_ + self.by


PIPELINE = make_pipeline(Shift(), FunctionTransformer(lambda x: x / 10), SGDRegressor(random_state=0, tol=1))


def start():
    global WEIGHT
    WEIGHT = 10


def weighs(x):
    return WEIGHT * x


def queries():
    return FRAME.query("x > @LIMIT").groupby("key")["x"].sum().to_dict()


def adds_a_column():
    FRAME[f"c{FRAME.shape[1]}"] = 0
    return list(FRAME)


def fits(by):
    return clone(PIPELINE).set_params(shift__by=by).fit(X, Y).predict(X).round(4).tolist()


def options():
    return pd.get_option("display.max_rows"), sklearn.get_config()["assume_finite"]


pd.set_option("display.max_rows", 4)
sklearn.set_config(assume_finite=True)
with Pool(initializer=start) as pool:
    for function in (options, queries, adds_a_column):
        show(pool, function)
    FRAME.describe()
    show(pool, adds_a_column)
    show(pool, fits, 2)
    model = SGDRegressor(random_state=0)
    print([pool.submit(model.partial_fit, X, Y).result().t_ for _ in range(3)])
    fitted = pool.submit(Shift(3).fit, X).result()
    print(type(fitted) is Shift, fitted, fitted.mean_)
    print(dask.compute(*(dask.delayed(abs)(-n) for n in range(3)), scheduler=pool), pool._max_workers)


@pd.api.extensions.register_dataframe_accessor("extent")
class Extent:
    def __init__(self, frame):
        self.frame = frame

    def cells(self):
        return self.frame.size


def uses_an_accessor():
    return pd.DataFrame({"a": [1, 2]}).extent.cells()


with Pool() as pool:
    show(pool, uses_an_accessor)
