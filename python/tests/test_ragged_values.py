"""Ragged itself, and the forms in which ragged values and strings go in. None of this needs a server."""

import pickle

import numpy as np
import pytest
import torch

import replayring
from replayring import Field, InvalidError, Ragged
from replayring._data import safetensors

ROWS = [[1, 2, 3], [], [4], [5, 6]]
VALUES, LENGTHS = [1, 2, 3, 4, 5, 6], [3, 0, 1, 2]
FIELDS = {
    "ids": Field("int32", ragged="tokens"),
    "logp": {"dtype": "float32", "ragged": "tokens"},
    "points": Field("float32", (2,), ragged="path"),
    "blob": Field("uint8", ragged="bytes"),
    "text": "string",
    "x": "int64",
}


def sent(**rows):
    file = replayring.encode(rows, fields=FIELDS)
    return {name: x.tolist() for name, x in safetensors.decode(np.frombuffer(file, np.uint8)).items()}


@pytest.fixture(params=[np.array, torch.tensor])
def make(request):
    return request.param


@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize(
    "key",
    [
        slice(1, 3),
        slice(None, None, -1),
        slice(0),
        [3, 0, 0],
        [],
        [True, False, False, True],
        np.array([-1, 1]),
    ],
)
def test_indexing_picks_the_rows_that_it_would_of_an_array(make, key, scale):
    rows = [row * scale for row in ROWS]
    ragged = Ragged(make([x for row in rows for x in row]), make(LENGTHS) * scale)
    assert ragged[key].tolist() == [rows[i] for i in np.arange(4)[key]]
    assert type(ragged[key].lengths) is type(ragged.values)


def test_a_row_is_a_view_and_the_whole_can_be_joined_and_pickled(make):
    ragged = Ragged(make(VALUES), make(LENGTHS))
    assert (len(ragged), ragged.offsets.tolist()) == (4, [0, 3, 3, 4, 6])
    assert ragged[torch.tensor([2])].tolist() == [[4]]
    assert np.concatenate([ragged, ragged[2:]]).tolist() == ROWS + ROWS[2:]
    assert pickle.loads(pickle.dumps(ragged)).tolist() == ROWS
    assert [row.tolist() for row in ragged.to_nested().unbind()] == ROWS
    ragged[-1][0] = 9
    assert ragged.values.tolist() == [1, 2, 3, 4, 9, 6]
    with pytest.raises(IndexError):
        ragged[4]
    with pytest.raises(TypeError, match="padded"):
        np.asarray(ragged)


def test_padding_goes_on_either_side_and_never_cuts_or_wraps(make):
    ragged = Ragged(make(np.array(VALUES, np.uint8)), make(LENGTHS))
    assert ragged.padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0]]
    values, mask = ragged[2:].padded(9, side="left", length=3, return_mask=True)
    assert (values.tolist(), mask.tolist()) == ([[9, 9, 4], [9, 5, 6]], [[0, 0, 1], [0, 1, 1]])
    assert tuple(ragged[:0].padded().shape) == (0, 0)
    for wrong, message in [
        ({"length": 2}, "longest row has 3"),
        ({"fill": -100}, "uint8"),
        ({"side": "up"}, "side"),
    ]:
        with pytest.raises(InvalidError, match=message):
            ragged.padded(**wrong)


def test_windows_have_two_axes_of_rows(make):
    windows = Ragged(make(VALUES), make([[3, 0], [1, 2]]))
    assert windows.tolist() == [ROWS[:2], ROWS[2:]]
    assert (windows[1, 1].tolist(), windows[:, 0].tolist()) == ([5, 6], [[1, 2, 3], [4]])
    assert windows.padded()[1].tolist() == [[4, 0, 0], [5, 6, 0]]


@pytest.mark.parametrize("lengths", [[3, 2], [7, -1], [3.0, 3.0], 6, [2**63 - 1, 2**63 - 1, 8]])
def test_lengths_must_be_counts_that_add_up(lengths):
    with pytest.raises(InvalidError, match="lengths"):
        Ragged(VALUES, lengths)


def tensors():
    return [torch.tensor(row, dtype=torch.int32) for row in ROWS]


FORMS = {
    "Ragged": lambda: Ragged(VALUES, LENGTHS),
    "Ragged of tensors": lambda: Ragged(torch.tensor(VALUES), torch.tensor(LENGTHS)),
    "lists": lambda: ROWS,
    "arrays": lambda: [np.array(row, np.int32) for row in ROWS],
    "arrays of several dtypes": lambda: [np.array(row) for row in ROWS],
    "strided big-endian arrays": lambda: [np.repeat(row, 2).astype(">i4")[::2] for row in ROWS],
    "strided arrays": lambda: [np.array(row, np.int32).repeat(2)[::2] for row in ROWS],
    "an array of objects": lambda: np.array([np.array(row) for row in ROWS], object),
    "tensors": tensors,
    "jagged": lambda: torch.nested.nested_tensor(tensors(), layout=torch.jagged),
    "strided": lambda: torch.nested.nested_tensor(tensors()),
    "jagged with holes": lambda: torch.nested.nested_tensor_from_jagged(
        torch.tensor([1, 2, 3, 0, 0, 4, 0, 5, 6]), torch.tensor([0, 4, 5, 7, 9]), torch.tensor(LENGTHS)
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_batch_is_sent_alike(form):
    assert sent(ids=FORMS[form]()) == {"ids": VALUES, "_length.tokens": LENGTHS}


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [
        ({"ids": [1, 2]}, 2),
        ({"ids": [[1, 2]]}, [2]),
        ({"ids": [[1, 2], [3, 4]]}, [2, 2]),
        ({"ids": np.ones((3, 2))}, [2, 2, 2]),
        ({"ids": np.ones((3, 0))}, [0, 0, 0]),
        ({"ids": np.ones((0, 2))}, []),
        ({"ids": []}, []),
        ({"ids": [[]]}, [0]),
        ({"ids": np.zeros(0)}, 0),
        ({"ids": [], "x": 1}, 0),
        ({"ids": [], "text": ""}, 0),
        ({"ids": np.zeros(0), "x": []}, []),
        ({"ids": [1, 2, 3], "_length.tokens": [1, 2]}, [1, 2]),
        ({"points": [[1, 2]]}, 1),
        ({"points": [[], [[1, 2]]]}, [0, 1]),
        ({"blob": b"a\0"}, 2),
        ({"blob": [b"a\0", b""]}, [2, 0]),
        ({"text": "é"}, 2),
        ({"text": ["a\0", "", "😀"]}, [2, 0, 4]),
        ({"text": np.array(["ab", "c"])}, [2, 1]),
        ({"text": []}, []),
    ],
)
def test_one_row_and_a_batch_are_told_apart(rows, lengths):
    axis = {"ids": "tokens", "points": "path", "blob": "bytes", "text": "text"}[next(iter(rows))]
    assert sent(**rows)[f"_length.{axis}"] == lengths


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            {"ids": [[1], [2, 3]], "logp": [[1, 2], [3]]},
            "'ids' and 'logp' share the axis 'tokens', but row 0",
        ),
        ({"ids": [[1]], "_length.tokens": [2]}, "'_length.tokens' and 'ids' share"),
        ({"ids": [1], "_length.tokens": [2]}, "'ids' add up to 2"),
        ({"ids": [[1]], "x": [1, 2]}, "'ids' has 1 row, want 2 rows"),
        ({"ids": [1, 2], "x": [1, 2]}, "'ids' has a row of the shape"),
        ({"ids": np.ones(2), "x": [1, 2]}, "'ids' has the shape"),
        ({"ids": [[1], [2]], "x": 1}, "but 'ids' has a batch"),
        ({"ids": [[1], None]}, "'ids' has None for row 1"),
        ({"ids": [np.array([0.5]), np.array([1])]}, "'ids' holds 0.5"),
        ({"ids": [b"abcd"]}, "'ids' holds text or bytes"),
        ({"blob": ["text"]}, "'blob' has a row of the type str"),
        ({"points": [np.ones((1, 2)), np.ones((1, 3))]}, r"'points' has a row of the shape \[1, 3\]"),
        ({"text": ["a", "\ud800"]}, r"'text' holds the lone surrogate '\\ud800'"),
        ({"text": [b"\xc3", b"\xa9"]}, "'text' holds bytes that are not UTF-8"),
        ({"text": Ragged([0xC3, 0xA9], [1, 1])}, "'text' holds bytes that are not UTF-8"),
        ({"text": ["a", 4]}, "'text' has a row of the type int"),
        ({"text": "ab", "x": [1, 2]}, "'text' is 'ab', want a list"),
        ({"text": ["a"], "x": 1}, "'x' has one row with no batch axis, but 'text'"),
        ({"x": Ragged([1], [1])}, "'x' has ragged rows"),
        ({"x": "1"}, "'x' holds text"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(rows, message):
    with pytest.raises(InvalidError, match=message):
        sent(**rows)


def test_steps_in_any_layout_keep_their_order():
    steps = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert sent(points=[steps])["points"] == sent(points=Ragged(steps, [3]))["points"] == steps.tolist()


def test_a_field_is_still_a_pair():
    field = pickle.loads(pickle.dumps(Field("int32", (2,), ragged="tokens", late=True)))
    assert (*field, field.ragged, field.late) == ("int32", (2,), "tokens", True)
    assert field != Field("int32", (2,)) == ("int32", (2,))
    assert field._replace(late=False) == Field("int32", (2,), ragged="tokens")
