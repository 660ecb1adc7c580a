"""The GPU kit's checks of appends, on the simulated driver and under the limits that they get on a GPU.

Strides are left to the rehearsal, since the stand-ins copy a strided array one element at a time.
"""

import pytest
from gpu.kit import inputs
from on_cudasim import late

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


@pytest.fixture
def client(start_server):
    with replayring.connect(start_server("--device=cuda", *inputs.SERVER_FLAGS).url) as connected:
        yield connected


@pytest.mark.parametrize("name", ["dtypes", "casts", "refusal"])
def test_the_check_passes_on_the_gpu_and_fails_through_the_host(name, client, kind, caplog):
    inputs.CHECKS[name](client, kind.upload)
    assert caplog.messages == []
    with pytest.raises(replayring.TooLargeError, match="--max-body"):
        inputs.CHECKS[name](client, lambda array: array)


def test_late_rows_are_waited_for(client, kind):
    inputs.late_rows_are_waited_for(client, kind.upload, lambda array: late(kind, array.peek()))
