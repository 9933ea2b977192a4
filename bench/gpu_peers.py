"""The peers of gpu.py. Each takes X and y as NumPy arrays, tunes a strength per column of y, and returns a predictor.

Libraries are imported on use, so that only those that are installed are needed. PyTorch takes a GPU if it finds one.
"""

import functools
import importlib

import numpy as np

ALPHAS = np.geomspace(1e6, 1, 25)
RUNS = 12


def bands_of(X):
    """The first third of the columns, and the others."""
    return 1 * (np.arange(X.shape[1]) >= X.shape[1] // 3)


def start(tool):
    """Import a peer's packages and start its device, whose name is returned."""
    for package in tool.split("+"):
        importlib.import_module({"sklearn": "sklearn.linear_model", "himalaya": "himalaya.ridge"}.get(package, package))
    if "torch" not in tool or tensor(np.zeros(1)).device.type == "cpu":
        return "cpu"
    return importlib.import_module("torch").cuda.get_device_name()


def tensor(array):
    import torch

    return torch.as_tensor(array, dtype=torch.float32, device="cuda" if torch.cuda.is_available() else "cpu")


def linear(coef, intercept):
    """From tensors of shape (columns, ...) and (...). Fetching them waits for the device."""
    coef, intercept = coef.detach().cpu().numpy(), intercept.detach().cpu().numpy()
    return lambda X: X @ coef + intercept


def ridge_cv(X, Y):
    """scikit-learn's leave-one-out ridge, through its array API."""
    import sklearn
    from sklearn.linear_model import RidgeCV

    with sklearn.config_context(array_api_dispatch=True):
        fitted = RidgeCV(ALPHAS, alpha_per_target=True).fit(tensor(X), tensor(Y))
    return linear(fitted.coef_.T, fitted.intercept_)


def himalaya_ridge(X, Y, folds=5):
    from himalaya.backend import set_backend
    from himalaya.ridge import RidgeCV

    set_backend("torch_cuda" if tensor(np.zeros(1)).is_cuda else "torch")
    fitted = RidgeCV(ALPHAS, fit_intercept=True, cv=folds, solver_params={"n_alphas_batch": 5}).fit(X, Y)
    return linear(fitted.coef_, fitted.intercept_)


def himalaya_runs(X, Y):
    """Its folds are consecutive rows, and so are the runs."""
    return himalaya_ridge(X, Y, RUNS)


def himalaya_bands(X, Y):
    """A linear kernel for each band, at 20 ratios."""
    import torch
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import solve_multiple_kernel_ridge_random_search as search

    set_backend("torch_cuda" if tensor(np.zeros(1)).is_cuda else "torch")
    X, Y, bands, share = tensor(X), tensor(Y), bands_of(X), 1 / (1 + np.geomspace(1e-2, 1e2, 20))
    parts, mixes = [(X - X.mean(0))[:, bands == band] for band in (0, 1)], np.float32([share, 1 - share]).T
    options = {"cv": RUNS, "n_alphas_batch": 5, "return_weights": "dual", "progress_bar": False}
    logs, dual, _ = search(torch.stack([A @ A.T for A in parts]), Y - Y.mean(0), mixes, alphas=ALPHAS, **options)
    coef = torch.cat([A.T @ tensor(dual) * tensor(log).exp() for A, log in zip(parts, logs, strict=True)])
    return linear(coef, Y.mean(0) - X.mean(0) @ coef)


def lasso_cv(X, Y):
    """On all the CPU's cores."""
    from sklearn.linear_model import LassoCV
    from sklearn.utils.parallel import Parallel, delayed

    if Y.ndim == 1:
        return LassoCV(cv=5, n_jobs=-1).fit(X, Y).predict
    fits = Parallel(n_jobs=-1)(delayed(LassoCV(cv=5).fit)(X, y) for y in Y.T)
    return lambda X: np.column_stack([fit.predict(X) for fit in fits])


def logistic_cv(X, y):
    """For all the labels at once, each with its own strength."""
    from torch.nn.functional import binary_cross_entropy_with_logits

    Y = tensor(y).reshape(len(y), -1)
    theta = _lbfgs_cv(tensor(X), Y, Y.shape[1], functools.partial(binary_cross_entropy_with_logits, reduction="none"))
    return linear(theta[:-1].reshape(-1, *y.shape[1:]), theta[-1].reshape(y.shape[1:]))


def softmax_cv(X, y):
    from torch.nn.functional import cross_entropy

    theta = _lbfgs_cv(
        tensor(X), tensor(y).long(), y.max() + 1, lambda z, y: cross_entropy(z, y, reduction="none")[:, None]
    )
    return linear(theta[:-1], theta[-1])


def _lbfgs_cv(X, Y, outputs, loss):
    """Five folds of L-BFGS with warm starts over ten strengths. The loss has a column for each choice."""
    import torch

    strengths, folds = np.geomspace(1e4, 0.3, 10), torch.arange(len(X), device=X.device) % 5

    def losses(X, Y, theta):
        return loss(X @ theta[:-1] + theta[-1], Y)

    def solve(X, Y, theta, strength):
        optimizer = torch.optim.LBFGS([theta], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

        def objective():
            optimizer.zero_grad()
            value = (losses(X, Y, theta).sum() + (strength * theta[:-1] ** 2).sum() / 2) / len(X)
            value.backward()
            return value

        optimizer.step(objective)
        return theta.detach()

    def zeros():
        return torch.zeros(X.shape[1] + 1, outputs, device=X.device, requires_grad=True)

    risks = torch.zeros(len(strengths), outputs, device=X.device)
    for fold in range(5):
        train, test, theta = (X[folds != fold], Y[folds != fold]), (X[folds == fold], Y[folds == fold]), zeros()
        for place, strength in enumerate(strengths):
            risks[place] += losses(*test, solve(*train, theta, strength)).sum(dim=0)
    return solve(X, Y, zeros(), tensor(strengths.copy())[risks.argmin(dim=0)])
