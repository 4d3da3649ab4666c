"""Fitted estimators as bytes that load without running stored code, in skops's format.

skops builds only the types that it trusts (scikit-learn's estimators, NumPy's and SciPy's arrays and
functions) and those that it is told to. What a file itself lists is never added to them.
"""

import contextlib
import copy
import functools
import inspect
import io
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson
import pandas as pd
import scipy.sparse
import sklearn
import skops.io

from domainbed_fair.adapters.estimators import Scorer
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.lib.errors import UserError

# skops leaves trees out since scikit-learn follows their indices unchecked; `_check_tree` checks them.
TREES = ["sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"]
# These hold settings or numbers, or compute from them. None reads a file, imports, or evaluates text.
PLAIN = [
    "collections.OrderedDict",
    "functools.partial",
    "numpy.dtype",
    "numpy.mean",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.interpolate._bsplines._BSpline",
    "fairlearn.preprocessing._correlation_remover.CorrelationRemover",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.multiclass._ConstantPredictor",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
    *(f"sklearn.feature_selection._univariate_selection.{name}" for name in ("chi2", "f_classif")),
    *(f"sklearn.gaussian_process.kernels.{name}" for name in ("ConstantKernel", "Product", "RBF", "Sum")),
    *(f"sklearn.metrics._classification.{name}_score" for name in ("accuracy", "balanced_accuracy", "f1")),
    *(f"sklearn.metrics._scorer.{name}" for name in ("_CurveScorer", "_Scorer")),
    *(f"sklearn.utils._metadata_requests.{name}" for name in ("MetadataRequest", "MethodMetadataRequest")),
    *(f"sklearn.model_selection._split.{name}" for name in ("KFold", "StratifiedKFold")),
]
# Their libraries read them from their own formats. They are trusted once the user has named the model's code.
BOOSTERS = ["lightgbm.basic.Booster", "xgboost.core.Booster"]
# What fitting leaves behind and predicting never reads. Some of it names a folder, or is by row.
LEFTOVERS = ["memory", "_optimizer", "cv_results_", "scorer_", "_sample_weight", "oob_decision_function_"]
SCORING_METHODS = ["predict", "predict_proba", "decision_function", "transform"]
OWN_MODULE = "(plug-in)"  # stands for the user's module, whose name depends on where its file lies


def dumps(scorer: Scorer, own_module: str | None) -> bytes:
    members = _trimmed(scorer.members)
    stored = skops.io.dumps(
        [members, scorer.shares, scorer.lottery, scorer.coded],
        compression=zipfile.ZIP_DEFLATED,
        compresslevel=1,
    )
    return _renamed(stored, own_module, OWN_MODULE)


def loads(stored: bytes, data: DataInfo, own_module: str | None = None, unfitted: Any = None) -> Scorer:
    """Also trusts what `own_module` defines and `unfitted` is made of: the user has named that code."""
    stored = _renamed(stored, OWN_MODULE, own_module)
    defined = vars(sys.modules[own_module]).values() if own_module else ()
    own = [value for value in defined if getattr(value, "__module__", None) == own_module]
    own += [part for part, _ in _contents(unfitted)]
    trusted = [*TREES, *PLAIN, *map(_type_name, own)]
    if unfitted is not None:
        trusted += BOOSTERS
    if others := sorted(set(skops.io.get_untrusted_types(data=stored)) - set(trusted)):
        raise UserError(f"it holds {', '.join(others)}, which cannot be loaded safely")
    members, shares, lottery, coded = skops.io.loads(stored, trusted)
    for part, width in _contents(members):
        if _type_name(part) in TREES:
            _check_tree(part, width)
    scorer = Scorer(members, shares, data.encoding, data.num_classes, lottery, coded)
    with contextlib.suppress(ValueError):  # only the made-up row's fault
        scorer.logits(
            np.zeros((1, data.encoding.width))
        )  # fails if another scikit-learn laid it out otherwise
    return scorer


def needs_own_code(stored: bytes) -> bool:
    return not set(skops.io.get_untrusted_types(data=stored)) <= {*TREES, *PLAIN}


def library_version() -> str:
    return sklearn.__version__


def holds_rows(scorer: Scorer, x: np.ndarray) -> bool:
    """Whether any part keeps a value for each of the training rows `x`, or some rows as it saw them."""
    watched = copy.copy(scorer)
    watched.members = _trimmed(scorer.members)
    suspects = False
    for part, width in list(_contents(watched.members)):
        if _is_array(part) and part.shape[:1] == (len(x),) and len(x) != width:
            return True
        if hasattr(part, "fit") and not inspect.isclass(part) and (kept := _kept_rows(part)):
            suspects = True
            for name in SCORING_METHODS:
                if hasattr(part, name):
                    setattr(part, name, _watching(getattr(part, name), kept))
    try:
        if suspects:
            watched.logits(x)
    except _RowFound:
        return True
    return False


class _RowFound(Exception):
    pass


def _watching(method: Callable[..., Any], kept: set[bytes]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(inputs: Any, *others: Any, **options: Any) -> Any:
        if not kept.isdisjoint(_row_keys(inputs)):
            raise _RowFound
        return method(inputs, *others, **options)

    return watched


def _kept_rows(estimator: Any) -> set[bytes]:
    """The rows of its own matrices. Those of the estimators inside it are their own."""
    parts = _contents(list(vars(estimator).values()), into=lambda part: not hasattr(part, "fit"))
    return {key for part, _ in parts if _is_array(part) for key in _row_keys(part)}


def _row_keys(matrix: Any) -> list[bytes]:
    """Rows of one repeated value are left out: a matrix of zeros is nobody's row."""
    matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub":
        return []
    rounded = matrix.astype(np.float32).round(4) + 0.0  # the sum turns -0.0 into 0.0
    return [row.tobytes() for row in rounded[(rounded != rounded[:, :1]).any(1)]]


def _trimmed(members: list[Any]) -> list[Any]:
    members = copy.deepcopy(members)
    for part, _ in list(_contents(members)):
        if hasattr(part, "fit") and type(part).__module__.startswith("sklearn."):
            vars(part).update({name: None for name in LEFTOVERS if name in vars(part)})
            if hasattr(part, "_fit_method"):  # neighbours: the search tree only speeds up what `_fit_X` gives
                part._tree, part._fit_method = None, "brute"
    return members


def _contents(root: Any, into: Callable[[Any], bool] = lambda part: True) -> Iterator[tuple[Any, int]]:
    """Every object in `root`, with the number of inputs of the nearest estimator around it."""
    waiting, seen = [(root, 0)], set()
    while waiting:
        part, width = waiting.pop()
        if (id(part), width) in seen:
            continue
        seen.add((id(part), width))
        yield part, width
        if _is_definition(part) or inspect.ismodule(part) or not into(part):
            continue
        if isinstance(part, np.ndarray):
            inner = list(part.flat) if part.dtype == object else []
        elif isinstance(part, dict | list | tuple | set):
            inner = list(part.values() if isinstance(part, dict) else part)
        else:
            attributes = {} if _is_array(part) else getattr(part, "__dict__", {})
            inner, width = list(attributes.values()), attributes.get("n_features_in_", width)
        waiting += [(value, width) for value in inner]


def _check_tree(tree: Any, width: int) -> None:
    """Each split must read an input that exists, and lead on to nodes that exist."""
    if hasattr(tree, "nodes"):
        nodes = tree.nodes
        splits = np.flatnonzero(nodes["is_leaf"] == 0)
        left, right, feature = nodes["left"], nodes["right"], nodes["feature_idx"]
        sound = (nodes["bitset_idx"][nodes["is_categorical"] != 0] < len(tree.raw_left_cat_bitsets)).all()
    elif sound := 0 < tree.node_count <= tree.capacity:
        left, right, feature = tree.children_left, tree.children_right, tree.feature
        splits = np.flatnonzero(left != -1)
    if sound:
        children, read = np.stack([left[splits], right[splits]]), feature[splits]
        sound = (
            len(left) and ((splits < children) & (children < len(left)) & (read >= 0) & (read < width)).all()
        )
    if not sound:
        raise UserError("one of its trees is damaged")


def _is_array(part: Any) -> bool:
    return isinstance(part, np.ndarray | pd.DataFrame | pd.Series) or scipy.sparse.issparse(part)


def _is_definition(part: Any) -> bool:
    """A class or a function. `isroutine` also takes a partial, which has no name."""
    return (inspect.isclass(part) or inspect.isroutine(part)) and hasattr(part, "__name__")


def _type_name(part: Any) -> str:
    named = part if _is_definition(part) else type(part)
    return f"{getattr(named, '__module__', None)}.{named.__name__}"


def _renamed(stored: bytes, module: str | None, new_name: str | None) -> bytes:
    if not (module and new_name):
        return stored
    old, new = (b'"__module__": ' + orjson.dumps(name) for name in (module, new_name))
    renamed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(stored)) as source, zipfile.ZipFile(renamed, "w") as target:
        for entry in source.infolist():
            content = source.read(entry)
            target.writestr(entry, content.replace(old, new) if entry.filename == "schema.json" else content)
    return renamed.getvalue()
