"""Each tool's way from arrays to a tuned model: ``tool(case, threads)`` gives ``(X, y) -> (coef, intercept)``.

Imports are local, because no one environment has all the tools. A tool returns None for a case that it cannot do.
"""

import numpy as np

FOLDS = 10


def our_model(case):
    import jax

    import alojax as aj

    jax.config.update("jax_enable_x64", True)
    loss = aj.losses.Logistic() if case.binary else aj.losses.Squared()
    return aj.Model(loss, aj.penalties.Lasso() if case.sparse else aj.penalties.Ridge())


def alojax(case, threads):
    import alojax as aj

    model = our_model(case)

    def tuned(X, y):
        fit = aj.tune(model, X, y).fit
        return np.asarray(fit.coef), np.asarray(fit.intercept)

    return tuned


def _ridge_grid(case):
    return np.logspace(case.decades - 1, -1, case.strengths)


def _fitted(make):
    def tuned(X, y):
        estimator = make(X, y).fit(X, y)
        return estimator.coef_, estimator.intercept_

    return tuned


def scikit_learn(case, threads, jobs=None):
    from sklearn.linear_model import LassoCV, LogisticRegressionCV, RidgeCV

    def make(X, y):
        if not case.binary and case.sparse:
            return LassoCV(cv=FOLDS, alphas=case.strengths, eps=10**-case.decades, n_jobs=jobs)
        if not case.binary:
            return RidgeCV(_ridge_grid(case), gcv_mode="svd" if jobs is None else "eigen")
        common = {"cv": FOLDS, "scoring": "neg_log_loss", "use_legacy_attributes": False, "n_jobs": jobs}
        if not case.sparse:
            return LogisticRegressionCV(Cs=1 / _ridge_grid(case), l1_ratios=[0], **common)
        strengths = abs(X.T @ (y - y.mean())).max() * np.logspace(0, -case.decades, case.strengths)
        return LogisticRegressionCV(Cs=1 / strengths, l1_ratios=[1], solver="liblinear", **common)

    return _fitted(make)


def scikit_learn_other(case, threads):
    """Folds in parallel or, for ridge, the other decomposition."""
    return scikit_learn(case, threads, jobs=2) if threads == 1 or not (case.binary or case.sparse) else None


def _glmnet_grid(case, X):
    """Strengths per row, as glmnet and adelie scale them; None for their own grid."""
    return None if case.sparse else _ridge_grid(case) / len(X)


def glmnet(case, threads):
    from glmnet import ElasticNet, LogitNet

    def make(X, y):
        return (LogitNet if case.binary else ElasticNet)(
            alpha=float(case.sparse),
            n_lambda=case.strengths,
            min_lambda_ratio=10**-case.decades,
            lambda_path=_glmnet_grid(case, X),
            standardize=False,
            n_splits=FOLDS,
            cut_point=0,
            scoring="log_loss" if case.binary else "mean_squared_error",
            n_jobs=threads,
            random_state=0,
        )

    return _fitted(make)


def adelie(case, threads):
    import adelie as ad

    def tuned(X, y):
        X, glm = np.asfortranarray(X), (ad.glm.binomial if case.binary else ad.glm.gaussian)(y)
        common = {"n_threads": threads, "progress_bar": False, "alpha": float(case.sparse)}
        search = ad.cv_grpnet(
            X, glm, n_folds=FOLDS, seed=0, min_ratio=10**-case.decades, lmda_path_size=case.strengths, **common
        )
        state = ad.grpnet(X, glm, lmda_path=search.lmdas[: search.best_idx + 1], early_exit=False, **common)
        return state.betas[-1].toarray(), state.intercepts[-1]

    return tuned


def bbai(case, threads):
    from bbai import glm

    def tuned(X, y):
        estimator = kind()
        estimator.fit(X, y.astype(int) if case.binary else y)
        return estimator.coef_, estimator.intercept_

    kinds = {(False, True): glm.LassoAlo, (False, False): glm.RidgeRegression, (True, False): glm.LogisticRegression}
    kind = kinds.get((case.binary, case.sparse))
    return tuned if kind else None


def randalo(case, threads):
    """It scores one fit, so scikit-learn's lasso goes down the grid until the risk is 10% above its least."""
    import torch
    from randalo import RandALO
    from sklearn.linear_model import Lasso

    torch.set_num_threads(threads)

    def tuned(X, y):
        centre, level = X.mean(axis=0), y.mean()  # it knows of no intercept
        X, y = np.asfortranarray(X - centre), y - level
        lasso, least = Lasso(fit_intercept=False, warm_start=True, copy_X=False), np.inf
        for alpha in abs(X.T @ y).max() / len(y) * np.logspace(0, -case.decades, case.strengths)[1:]:
            risk = float(
                RandALO.from_sklearn(lasso.set_params(alpha=alpha).fit(X, y), X, y).evaluate(torch.nn.MSELoss())
            )
            if risk < least:
                least, coef = risk, lasso.coef_.copy()
            elif risk > 1.1 * least:
                break
        return coef, level - centre @ coef

    return tuned


def tools_for(case):
    """The peers to try. randalo is for a large lasso, and bbai, which can run on for minutes, for synthetic data."""
    large = case.sparse and not case.binary and case.rows >= 3000
    left_out = {"alojax"} | (set() if large else {"randalo"}) | ({"bbai"} if case.source else set())
    return [tool for tool in TOOLS if tool not in left_out]


TOOLS = {
    "alojax": [alojax],
    "scikit-learn": [scikit_learn, scikit_learn_other],
    "adelie": [adelie],
    "glmnet": [glmnet],
    "bbai": [bbai],
    "randalo": [randalo],
}
