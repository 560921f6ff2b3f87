"""How much of the label a layer's outputs hold in linear form."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def linear_probe(train: tuple[ArrayLike, ArrayLike], test: tuple[ArrayLike, ArrayLike]) -> float:
    """The test accuracy of a logistic regression on standardised features. Each split is (features, labels).

    >>> ll.linear_probe(data, ll.load_data("digits").test) > 0.85
    True
    """
    (x, y), (test_x, test_y) = ((np.reshape(a, (np.shape(a)[0], -1)), np.asarray(b)) for a, b in (train, test))
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    return float(probe.fit(x, y).score(test_x, test_y))
