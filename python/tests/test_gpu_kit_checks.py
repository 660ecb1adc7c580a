"""The GPU kit's checks pass on the simulated driver, and fail where they should."""

import pytest
from gpu.kit import inputs, sharing
from on_cudasim import late

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


@pytest.fixture
def connect(start_server):
    return lambda *flags: replayring.connect(start_server("--device=cuda", *flags).url)


def passes_only_on_the_gpu(check, client, put):
    with client:
        check(client, put)
        with pytest.raises(replayring.TooLargeError, match="--max-body"):
            check(client, lambda array: array)


@pytest.mark.parametrize("name", ["dtypes", "casts", "refusal"])
def test_a_check_of_appends_passes_only_on_the_gpu(name, connect, kind, caplog):
    passes_only_on_the_gpu(inputs.CHECKS[name], connect(*inputs.SERVER_FLAGS), kind.upload)
    assert caplog.messages == []


def test_the_check_of_strides_passes_only_on_the_gpu(connect, torch, caplog):
    class Sliceable(torch.Tensor):
        T = property(lambda self: self.viewed(lambda layout: layout.T))

        def __getitem__(self, index):
            return self.viewed(lambda layout: layout[index])

    passes_only_on_the_gpu(inputs.strides_are_followed, connect(*inputs.SERVER_FLAGS), Sliceable.upload)
    assert caplog.messages == []


def test_late_rows_are_waited_for(connect, kind):
    with connect(*inputs.SERVER_FLAGS) as client:
        inputs.late_rows_are_waited_for(client, kind.upload, lambda array: late(kind, array.peek()))


def test_priorities_that_stall_the_stream_fail_their_check(connect, torch, monkeypatch):
    update = replayring.DrawnBatch.update_priorities
    monkeypatch.setattr(
        replayring.DrawnBatch, "update_priorities", lambda batch, x: update(batch, x.numpy(force=True))
    )
    with connect() as client, pytest.raises(AssertionError, match="waited for the stream"):
        sharing.priorities_do_not_stall_the_stream(client, torch)
