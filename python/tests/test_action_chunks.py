"""The guide to action chunks, and its example."""

import re
from pathlib import Path

import numpy as np
import pytest
from examples import action_chunks

PAGE = (Path(__file__).parents[2] / "docs/guide/action-chunks.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("flags", [[], ["--device", "disk"]], ids=["memory", "disk"])
def test_the_example_fills_its_table_and_learns_chunks(start_server, tmp_path, flags, capsys):
    server = start_server("--scratch-dir", str(tmp_path))
    action_chunks.main(["--url", server.url, "--episodes", "10", "--updates", "10", *flags])
    output = capsys.readouterr().out
    assert "300 rows held" in output
    assert "obs.front (64, 2, 48, 48, 3), action (64, 8, 2)" in output
    learnt, repeated = map(float, re.findall(r"error of .* (\S+)", output))
    assert learnt < repeated / 2


def test_the_guides_code_runs(client):
    create, *rest = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {"client": client, "policy": lambda obs: 0, "value": lambda obs: 0}
    exec(create, names)
    action_chunks.demonstrate(names["table"], 1)
    exec("\n".join(rest), names)
    assert names["target"].shape == (64,)
    assert names["target"].max() == pytest.approx((1 - 0.99**8) / 0.01)

    table, batch, whole = names["table"], names["batch"], names["batch"].masks["action"][:, -1]
    assert (names["counts"] >= whole).all()
    later = table.get(batch.ids[whole] + 7)  # the last step of each chunk
    history = np.stack([later["obs"]["front"], later["next_obs"]["front"]], axis=1)
    np.testing.assert_array_equal(batch["next_obs"]["front"][whole], history)
