"""Many classes on real data: `speed` beside LogisticRegressionCV, and `accuracy` against exact refits.

The text is the paragraphs of the docstrings of SciPy and scikit-learn (both BSD), each labelled by its source file. Its
features are TF-IDF, either sparse or reduced by an SVD to unit vectors. So figures vary a little with those packages.
"""

import argparse
import functools
import pathlib
import re
import subprocess
import sys
import time
import warnings

import numpy as np
import real_data
import scipy
import sklearn
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import alojax as aj
from alojax._inputs import sizes


@functools.cache
def paragraphs(classes):
    """Up to 160 from each of the files that have most, in a random order. None occurs twice."""
    seen, files = set(), []
    for package in (scipy, sklearn):
        for path in sorted(pathlib.Path(package.__file__).parent.rglob("*.py")):
            texts = "\n\n".join(re.findall(r'"""(.*?)"""', path.read_text("utf-8"), re.S)).split("\n\n")
            own = dict.fromkeys(" ".join(text.split()) for text in texts if len(text.split()) >= 12)
            files.append([text for text in own if text not in seen and "tests" not in path.parts])
            seen.update(own)
    rng, files = np.random.default_rng(0), sorted(files, key=len, reverse=True)[:classes]
    rows = [(text, label) for label, own in enumerate(files) for text in rng.permutation(own)[:160]]
    texts, labels = zip(*(rows[place] for place in rng.permutation(len(rows))), strict=True)
    return TfidfVectorizer(min_df=2, sublinear_tf=True, dtype=np.float32).fit_transform(texts), np.array(labels)


def text(classes, columns=None):
    X, y = paragraphs(classes)
    return X if columns is None else normalize(TruncatedSVD(columns, n_iter=2, random_state=0).fit_transform(X)), y


def split(X, y, share=None, shots=None):
    """Training rows, which are a share of each class or so many, and then the fresh ones."""
    counts = np.bincount(y := y.astype(int))
    ranks = np.argsort(np.argsort(y, kind="stable")) - (np.cumsum(counts) - counts)[y]
    train = ranks < (shots or share * counts[y])
    return X[train], y[train], X[~train], y[~train]


SPEED = {
    "20 classes, 6 rows each": lambda: split(*text(20, 256), shots=6),
    "digits": lambda: split(*real_data.load("digits"), 0.8),
    "10 classes": lambda: split(*text(10, 256), 0.8),
    "30 classes, sparse": lambda: split(*text(30), 0.8),
    "100 classes": lambda: split(*text(100, 256), 0.8),
}
ACCURACY = {
    "digits": lambda: split(*real_data.load("digits"), 0.4),
    "diamond cuts": lambda: split(*real_data.load("diamond cuts", 1500), 0.5),
    "20 classes, 6 rows each": lambda: split(*text(20, 256), shots=6),
    "10 classes": lambda: split(*text(10, 64), 0.4),
    "25 classes": lambda: split(*text(25, 48), 0.15),
}


def softmax(y, strength=1.0):
    return aj.Model(aj.losses.Multinomial(y.max() + 1), aj.penalties.Ridge(strength))


def log_loss(y, z):
    return np.mean(scipy.special.logsumexp(z := np.asarray(z), axis=1) - z[np.arange(len(y)), y])


def timed(call, threads=None):
    with threadpool_limits(threads):
        start = time.perf_counter()
        return call(), time.perf_counter() - start


def speed(name):
    """The first call of a fresh process. scikit-learn gets 5 folds, and the faster of one thread and all."""
    X, y, X_new, y_new = SPEED[name]()
    best, seconds = timed(lambda: aj.tune(softmax(y), X, y))
    peer = LogisticRegressionCV(cv=5, scoring="neg_log_loss")
    least = min(timed(lambda: peer.fit(X, y), threads)[1] for threads in (None, 1))
    ratio = log_loss(y_new, best.predict(X_new)) / log_loss(y_new, peer.decision_function(X_new))
    print(f"| {name} | {X.shape[0]}×{X.shape[1]} | {seconds:.2f} | {least:.2f} | {ratio:.3f} |", flush=True)


def accuracy(names, orders):
    """At the best strength, and a tenth and ten times it. Each order of the rows draws other folds."""
    sizes._FEW_COORDINATES = sizes._PRODUCTS_PER_HESSIAN = 0  # so that even the small problems form no Hessian
    found = []
    for name in names:
        (X, y, *_), errors = ACCURACY[name](), []
        best = float(aj.tune(softmax(y), X, y).model.penalty.strength)
        for model in (softmax(y, best * factor) for factor in (0.1, 1, 10)):
            exact = float(aj.loo(model, X, y, uncertainty=False).value)
            for rows in (np.random.default_rng(seed).permutation(len(y)) for seed in range(orders)):
                risks = (call(model, X[rows], y[rows]) for call in (functools.partial(aj.loo, tol=0.01), aj.alo))
                errors.append([abs(float(risk.value) / exact - 1) for risk in risks])
        found += errors
        summarize(f"{name}, {X.shape[0]}×{X.shape[1]}", errors)
    summarize("all", found)


def summarize(name, errors):
    checked, quick = np.transpose(errors)
    print(
        f"| {name} | {np.sum(checked <= 0.01)} of {len(checked)} | {checked.max():.1%} | {quick.max():.1%} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["speed", "accuracy"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--orders", type=int, default=8)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.study == "accuracy":
        print("| data | `tol=0.01` holds | its worst error | that of `alo` |\n" + "|---" * 4 + "|")
        accuracy(options.names or ACCURACY, options.orders)
    elif len(options.names) == 1:
        speed(*options.names)
    else:
        print("| data | shape | `tune`, s | scikit-learn, s | ratio of fresh risks |\n" + "|---" * 5 + "|", flush=True)
        for case in options.names or SPEED:
            subprocess.run([sys.executable, __file__, "speed", case], check=True)
