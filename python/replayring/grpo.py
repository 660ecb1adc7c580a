"""The table that `replayring.trl` trains from, and the generators' side of it.

Importing this module imports neither torch nor TRL.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ._client import Client
from ._consumers.groups import GroupId
from ._errors import AbortedError, InvalidError, NotFoundError, NotReadyError
from ._table import Table
from ._transport.retry import deadline_after

__all__ = ["Policy", "create_table", "generate"]

_POLL_SECONDS = 0.1
_CACHE_NAMES = "cache", "past_key_values", "cache_params"  # by the model and the version of transformers


def create_table(
    client: Client,
    name: str,
    *,
    groups: Mapping[str, Any],
    capacity: int = 4096,
    max_prompt_length: int = 512,
    max_completion_length: int = 512,
    rewards: Sequence[str] = ("reward",),
    scorers: Sequence[str] = ("score",),
    fields: Mapping[str, Any] | None = None,
    ragged: Mapping[str, Any] | None = None,
    lease: Any = "60s",
) -> Table:
    """Creates a table of rollouts, with the consumer "train", or opens it if it exists.

    It has room for `capacity` rows of the greatest lengths. `rewards` names its late fields, and `scorers`
    the consumers that write them: none, if generators append the rewards. `fields` and `ragged` add to the
    definition, such as the text that a scorer reads. A group ends after 30 minutes unless `groups` has
    another `timeout`, so that a dead generator does not keep its place for good.
    """
    needed = {
        "prompt_ids": {"dtype": "int32", "ragged": "prompt_tokens"},
        "completion_ids": {"dtype": "int32", "ragged": "completion_tokens"},
        "logprobs": {"dtype": "float32", "ragged": "completion_tokens"},
        "env_mask": {"dtype": "uint8", "ragged": "completion_tokens", "default": 1},
        "temperature": "float32",
    }
    names = [*needed, *rewards, *(fields or {})]
    if isinstance(rewards, str) or not rewards:
        raise InvalidError(f"rewards is {rewards!r}, want a list of one or more names")
    if isinstance(scorers, str) or "train" in scorers:
        raise InvalidError(f'scorers is {scorers!r}, want a list of names other than "train"')
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InvalidError(f"the fields {repeated} are defined twice: the table has {list(needed)} already")
    lengths = {"prompt_tokens": max_prompt_length, "completion_tokens": max_completion_length}
    axes = {axis: {"capacity": capacity * most, "max": most} for axis, most in lengths.items()}
    scoring = {scorer: {"needs": [], "lease": lease} for scorer in scorers}
    return client.create_table(
        name,
        capacity=capacity,
        fields={**needed, **{name: {"dtype": "float32", "late": True} for name in rewards}, **(fields or {})},
        ragged={**axes, **(ragged or {})},
        groups={"timeout": "30m", **groups},
        consumers={**scoring, "train": {"by": "group", "lease": lease}},
        device="cpu",
    )


def trainable(model: Any) -> dict[str, Any]:
    """Returns what a trainer publishes: the parameters that it changes, with tied ones named once."""
    return {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}


class Policy:
    """Keeps a generator's torch model at the weights that the trainer has published."""

    def __init__(self, client: Client, table: Table, model: Any, *, weights: str = "policy") -> None:
        self.table, self.model = table, model.eval()
        self.version = -1  # of the weights in the model
        self._client, self._name = client, weights
        self._weights: Any = None

    def open(self, *, timeout: float | None = None) -> GroupId:
        """Loads the newest weights, and opens a group with their version.

        It waits for the trainer's first weights, and for room under the table's `max_open`.
        """
        deadline, wait = deadline_after(timeout), 0.0
        while True:
            # A trainer publishes just before it makes room. Waiting inside `Table.open` would therefore
            # give the group the older version.
            self.refresh(timeout=wait)
            try:
                if self.version < 0:
                    raise NotReadyError(f"no trainer has published the weights {self._name!r}")
                return self.table.open(version=self.version, timeout=0)
            except AbortedError:
                if not self.refresh():  # `expire` follows `publish`, so newer weights should be there
                    raise
            except NotReadyError:
                if time.monotonic() >= deadline:
                    raise
                wait = _POLL_SECONDS

    def refresh(self, *, timeout: float = 0) -> bool:
        """Loads newer weights if there are any within `timeout`, and returns whether it did."""
        try:
            self._weights = self._weights or self._client.weights(self._name, framework="torch")
        except NotFoundError:
            time.sleep(timeout)
            return False
        try:
            version, state = self._weights.fetch(after=self.version, timeout=timeout)
        except NotReadyError:
            return False
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, value in state.items():
            if name not in parameters or parameters[name].shape != value.shape:
                raise InvalidError(
                    f"weights {self._name!r} hold {name} of shape {list(value.shape)}, and this model "
                    "does not: build it as the trainer's is built, with the same PEFT adapter if any"
                )
        for name, value in state.items():
            parameters[name].detach().copy_(value)
        self.version = version
        return True


def generate(
    model: Any,
    prompt_ids: Sequence[int],
    n: int,
    *,
    max_completion_length: int,
    stop: Collection[int],
    temperature: float = 1.0,
) -> dict[str, Any]:
    """Samples n completions from a transformers model, and returns them as rows for `append`.

    A completion ends with a token of `stop`, or at the greatest length. The tokens come from the whole
    softmax, as the trainer assumes. `model.generate` would apply the model's own top-k and penalties.
    """
    import torch

    if not (temperature > 0 and min(n, max_completion_length, len(prompt_ids)) > 0):
        raise InvalidError("generate needs a prompt, and n, max_completion_length and temperature above 0")
    latest = torch.as_tensor(prompt_ids, dtype=torch.long, device=model.device).repeat(n, 1)
    stop_ids, lengths = latest.new_tensor(list(stop)), latest.new_zeros(n)
    running = torch.ones_like(lengths, dtype=torch.bool)
    cache: dict[str, Any] = {}
    tokens: list[Any] = []
    logprobs: list[Any] = []
    with torch.no_grad():
        while len(tokens) < max_completion_length and running.any():
            output = model(input_ids=latest, use_cache=True, logits_to_keep=1, **cache)
            if not (cache := {name: value for name, value in output.items() if name in _CACHE_NAMES}):
                raise InvalidError("the model returned no cache, which generate needs")
            choices = (output.logits[:, -1].float() / temperature).log_softmax(dim=-1)
            latest = choices.exp().multinomial(1)
            tokens.append(latest)
            logprobs.append(choices.gather(1, latest))
            lengths += running
            running &= ~torch.isin(latest[:, 0], stop_ids)

    def rows(steps: list[Any]) -> list[Any]:
        return [row[:k] for row, k in zip(torch.cat(steps, 1).cpu().numpy(), lengths.tolist(), strict=True)]

    return {
        "prompt_ids": [np.asarray(prompt_ids)] * n,
        "completion_ids": rows(tokens),
        "logprobs": rows(logprobs),
        "temperature": [temperature] * n,
    }
