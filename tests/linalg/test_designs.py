"""Every kind of `Design` and `Factor` against the plain matrix that it stands for."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import counted

from alojax._backend.accelerator import Accelerator
from alojax._backend.choice import backend_for, running_on
from alojax._linalg.design import centred
from alojax._linalg.device_design import device_design
from alojax._linalg.factor import RootFactor, by_cholesky, directions, least_norm_root
from alojax._linalg.hessian_solver import Hessian
from alojax._linalg.implicit_design import implicit_design
from alojax._linalg.matrix_free import MatrixFreeFactor, Probing, concave_rows

ROWS, COLUMNS = 150, 140
SOME = np.array([140, 3, 77, 5])
rng = np.random.default_rng(0)
X = ((rng.random((ROWS, COLUMNS)) < 0.3) * rng.lognormal(0, 1.5, (ROWS, COLUMNS))).astype(np.float32).astype(float)
WEIGHTS = rng.uniform(0.5, 2, ROWS) * (np.arange(ROWS) != 7)
MATRIX = np.c_[X - np.average(X, axis=0, weights=WEIGHTS), np.ones(ROWS)]
DESIGNS = {
    "dense": lambda: centred(X, WEIGHTS),
    "implicit": lambda: implicit_design(X, WEIGHTS, True),
    "sparse": lambda: implicit_design(scipy.sparse.csc_array(X), WEIGHTS, True),
    "device": lambda: device_design(jax.device_put(X.astype(np.float32)), WEIGHTS, True),
}


@pytest.fixture(params=DESIGNS)
def whole(request):
    place = (lambda: Accelerator(jax.devices()[0])) if request.param == "device" else lambda: None
    with running_on(backend_for(place=place)):
        yield DESIGNS[request.param]()[0]


@pytest.fixture(params=["all columns", "some columns"])
def pair(request, whole):
    """A design and its matrix."""
    return (whole, MATRIX) if request.param == "all columns" else (whole.columns(SOME), MATRIX[:, SOME])


def assert_close(found, expected, tolerance=1e-11):
    assert isinstance(found, np.ndarray) and found.shape == expected.shape
    assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("leading", [(), (3,), (2, 20)])
def test_products(pair, leading):
    design, matrix = pair
    thetas, vectors = (rng.normal(size=(*leading, length)) for length in matrix.shape[::-1])
    assert_close(design.times(thetas), thetas @ matrix.T)
    assert_close(design.transposed_times(vectors), vectors @ matrix)


def test_sums_of_squares_and_gram_matrices(pair):
    design, matrix = pair
    by_row, by_column = (rng.uniform(0, 2, length) for length in matrix.shape)
    assert_close(design.squares(by_row), by_row @ matrix**2)
    assert_close(design.row_squares(by_column), matrix**2 @ by_column)
    assert_close(design.gram(by_row - 0.5), matrix.T * (by_row - 0.5) @ matrix)
    assert_close(design.row_gram(by_column), matrix * by_column @ matrix.T)
    assert_close(design.in_float32().gram(by_row), matrix.T * by_row @ matrix, 1e-5)


def test_parts(pair):
    design, matrix = pair
    assert_close(design.written_out(), matrix.T)
    assert design.some_rows(slice(None)) is design
    assert_close(design.some_rows(np.array([9, 2, 149])).written_out(), matrix[[9, 2, 149]].T)
    limits = 4 * np.abs(matrix).mean(axis=0) + 3
    rows, columns, values = design.entries_above(limits)
    assert set(zip(rows, columns, strict=True)) == set(zip(*np.nonzero(abs(matrix) > limits), strict=True)) != set()
    assert_close(values, matrix[rows, columns])


def test_another_basis(pair):
    design, matrix = pair
    basis = rng.normal(size=(3, design.size))
    images = basis @ matrix.T
    assert_close(design.in_basis(basis).gram(WEIGHTS), images * WEIGHTS @ images.T)
    assert_close(design.in_basis(basis).squared().times(np.ones(3)), np.sum(images**2, axis=0))
    assert_close(design.row_norms(basis), np.sum(images**2, axis=0))


def test_other_weights_centre_it_anew(whole):
    weights = WEIGHTS * (np.arange(ROWS) % 3 > 0)
    design, means = whole.recentred(weights)
    assert_close(means, np.average(MATRIX[:, :-1], axis=0, weights=weights))
    assert_close(design.written_out(), np.c_[MATRIX[:, :-1] - means, np.ones(ROWS)].T)


def by_root(design, l2, float32=False):
    hessian = (design.in_float32() if float32 else design).gram(WEIGHTS) + np.diag(l2)
    root, error, _ = by_cholesky(hessian, np.finfo(np.float32 if float32 else float).eps)
    return RootFactor(error, np.True_, root, float32)


def by_directions(design, l2):
    found = directions(
        design.gram(WEIGHTS) + np.diag(l2), lambda basis: design.in_basis(basis).gram(WEIGHTS), np.diag(l2)
    )
    return RootFactor(found.error, np.True_, least_norm_root(found, l2))


def by_products(design, l2):
    return MatrixFreeFactor(np.array(1e-4), np.True_, Hessian(design, WEIGHTS, l2), concave_rows(WEIGHTS), Probing())


@pytest.mark.parametrize(
    "make, tolerance",
    [
        (by_root, 1e-10),
        (lambda *given: by_root(*given, float32=True), 1e-4),
        (by_directions, 1e-10),
        (by_products, 1e-3),
    ],
    ids=["cholesky", "float32", "directions", "conjugate gradients"],
)
def test_a_factor_inverts_the_hessian(whole, make, tolerance):
    l2 = np.r_[np.full(COLUMNS, 50.0), 0]
    factor, inverse = make(whole, l2), np.linalg.inv(MATRIX.T * WEIGHTS @ MATRIX + np.diag(l2))
    vectors = rng.normal(size=(2, COLUMNS + 1))
    assert_close(factor.solve(vectors), vectors @ inverse, tolerance)
    white, q = factor.whiten_rows(whole, np.arange(5))[:, 0], np.sum(MATRIX @ inverse * MATRIX, axis=1)
    assert_close(np.vecdot(white, factor.finish(white)), q[:5], tolerance)
    assert_close(factor.as_preconditioner().solve(vectors), vectors @ inverse, 100 * tolerance)
    assert not factor.is_singular() and factor.is_rough == (tolerance == 1e-4)
    if factor.is_explicit:
        assert_close(factor.basis().T @ factor.basis(), inverse, tolerance)
    if factor.probes() is None:
        assert_close(factor.row_variances(whole), q, tolerance)
    else:
        assert np.median(np.abs(factor.row_variances(whole) / q - 1)) < 0.05


def test_a_factor_knows_its_null_space(whole):
    copied = whole.in_basis(np.eye(whole.size)[[3, 3, 77]])
    hessian = copied.gram(WEIGHTS)
    factor = by_directions(copied, np.zeros(3))
    assert factor.is_singular()
    assert_close(factor.solve(hessian), np.linalg.pinv(hessian, hermitian=True) @ hessian, 1e-9)


@pytest.mark.parametrize("float32", [False, True])
def test_a_factor_of_several_outputs_gives_each_rows_block(pair, float32, monkeypatch):
    monkeypatch.setattr("alojax._linalg.factor.CHUNK_NUMBERS", 2**9)  # so that the last chunk is padded
    design, matrix = pair
    root = rng.normal(size=(2 * design.size,) * 2)
    blocks = RootFactor(np.zeros(()), np.True_, root, float32).block_variances(design, 2)
    inverse = (root.T @ root).reshape(2, design.size, 2, design.size)
    expected = np.einsum("ij,ajbk,ik->iab", matrix, inverse, matrix, optimize=True)
    assert_close(blocks, expected, 1e-5 if float32 else 1e-11)


def test_other_columns_and_vectors_compile_nothing(whole):
    def use(columns, vectors):
        part = whole.columns(np.arange(columns))
        part.transposed_times(part.times(np.ones((vectors, columns))))
        part.gram(WEIGHTS), part.row_norms(np.eye(columns)), part.some_rows(np.arange(vectors))

    use(5, 2)
    with counted() as counts:
        use(60, 9), use(1, 30)
    assert counts.programs == 0
