"""The capsules that carry batches on a GPU, here made of host memory so that real torch can take them."""

import weakref

import numpy as np
import pytest

from replayring._cuda.dlpack import _DTYPES, Exporter, View

torch = pytest.importorskip("torch")

CPU = (1, 0)


@pytest.mark.parametrize("shape", [[], [0, 3], [5], [2, 1, 3]])
def test_torch_reads_every_dtype(shape):
    memory = (np.arange(256) % 3 == 0).astype(np.uint8)
    places = [{"dtype": dtype, "shape": shape, "offset": 64} for dtype in _DTYPES]
    capsules = Exporter(memory.ctypes.data, CPU, lambda: None).export(places)
    for dtype, capsule in zip(_DTYPES, capsules, strict=True):
        got = torch.from_dlpack(capsule)
        assert (got.dtype, list(got.shape), got.is_contiguous()) == (getattr(torch, dtype), shape, True)
        assert got.reshape(-1).view(torch.uint8).tolist() == memory[64 : 64 + got.nbytes].tolist()


def test_a_view_describes_and_holds_what_torch_exports():
    for dtype in _DTYPES:
        whole = torch.zeros(4, 1, 6, dtype=getattr(torch, dtype))
        for tensor in (
            whole,
            whole[1:],
            whole[1, 0, 2],
            whole[:, :, ::2],
            whole.permute(1, 0, 2),
            whole[::3],
        ):
            view = View(tensor.__dlpack__())
            assert (view.address, view.dtype, view.nbytes) == (tensor.data_ptr(), dtype, tensor.nbytes)
            assert (view.shape, view.is_compact) == (list(tensor.shape), tensor.is_contiguous())
    assert View(torch.zeros(1, dtype=torch.complex64).__dlpack__()).dtype is None
    memory = np.zeros(3)
    view, alive = View(torch.from_numpy(memory).__dlpack__()), weakref.ref(memory)
    del memory
    assert alive() is not None
    del view
    assert alive() is None


def test_memory_is_held_by_capsules_views_and_autograd():
    memory, released = np.ones(4, np.float32), []
    exporter = Exporter(memory.ctypes.data, CPU, lambda: released.append(True))
    places = [{"dtype": "float32", "shape": [4], "offset": 0}]
    weight = torch.ones(4, requires_grad=True)
    for hold in (
        lambda capsule: capsule,
        lambda capsule: torch.from_dlpack(capsule)[1:].detach(),
        lambda capsule: torch.from_dlpack(capsule) * weight,
        lambda capsule: np.from_dlpack(torch.from_dlpack(capsule)),
    ):
        held = hold(*exporter.export(places))
        assert exporter.is_held()
        del held
        assert not exporter.is_held()
    last = torch.from_dlpack(*exporter.export(places))
    del exporter
    assert not released
    del last
    assert released == [True]
