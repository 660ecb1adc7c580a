"""TRL's GRPOTrainer, for groups that other processes generate and score."""

import operator
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

import torch
import trl
from accelerate.utils import broadcast_object_list
from datasets import Dataset
from transformers import TrainerCallback

from ._adapters import trl_checks
from ._adapters.trl_rows import Expected, Row, rows_of
from ._client import Client
from ._consumers.batch import ConsumedBatch
from ._errors import ConflictError, InvalidError, NotReadyError, logger
from ._table import Table
from ._transport.retry import deadline_after
from .grpo import trainable

__all__ = ["GRPOTrainer"]

trl_checks.check_version(trl.__version__)

_REPORT_SECONDS = 60.0
_T = TypeVar("_T")


class GRPOTrainer(trl.GRPOTrainer):
    """Trains on the groups of `table`, and publishes the model as the weights `weights` of `client`.

    It works in rounds: consume groups, train on them, publish a version, ack them, and expire the groups
    that are now more than `max_staleness` versions old. `timeout` bounds the wait for a round's groups.
    `rewards` names the fields that stand for TRL's reward functions. Other keywords go to TRL's trainer.
    """

    def __init__(
        self,
        model: Any,
        *,
        args: trl.GRPOConfig,
        client: Client,
        table: Table,
        max_staleness: int = 1,
        weights: str = "policy",
        consumer: str = "train",
        rewards: Sequence[str] = ("reward",),
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        if operator.index(max_staleness) < 0:
            raise InvalidError(f"max_staleness is {max_staleness}, want 0 or more")
        if isinstance(rewards, str) or not rewards:
            raise InvalidError(f"rewards is {rewards!r}, want a list of one or more names")
        trl_checks.check_settings(args, options)
        # A round is one of TRL's generation batches, or as many as one optimizer step accumulates.
        uses = args.steps_per_generation * args.num_iterations
        self._round_steps = max(uses, args.gradient_accumulation_steps)
        self._round_groups = self._round_steps // uses * args.generation_batch_size // args.num_generations
        trl_checks.check_table(table, consumer, rewards, args.num_generations, self._round_groups)

        # The dataset only drives the loop, with one round for each epoch.
        placeholder = Dataset.from_dict({"prompt": [""] * self._round_groups})
        super().__init__(model, [_named(name) for name in rewards], args, placeholder, **options)
        trl_checks.check_model(self)
        self.rollout_func = self._stored_rollouts
        self.eos_token_ids: list[int] = [*self.eos_token_ids, *_end_of_turn(self._tokenizer)]
        self.add_callback(_Rounds(self))

        self.client, self.table, self.max_staleness = client, table, max_staleness
        self.version = -1  # of the weights last published
        self._weights_name, self._consumer, self._timeout = weights, consumer, timeout
        self._held = ExitStack()  # acks the round's groups when it is closed
        self._batch: ConsumedBatch | None = None
        self._waiting: deque[Row] = deque()  # the round's rows that TRL has yet to ask for
        self._rows: list[Row] = []  # this process's part of the generation batch

    def train(self, *args: Any, **options: Any) -> Any:
        """Trains as TRL does. An exception gives the round's groups back, as a failed attempt."""
        with self._held:
            return super().train(*args, **options)

    def evaluate(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidError(f"this trainer generates nothing: {trl_checks.EVALUATION}")

    predict = evaluate

    # Rounds. Only the first process talks to the server.

    def _on_first_process(self, function: Callable[[], _T]) -> _T:
        """Gives every process the function's result, or its exception."""
        outcome: list[Any] = [None, None]
        if self.accelerator.is_main_process:
            try:
                outcome[0] = function()
            except Exception as error:
                outcome[1] = error
        result: _T
        result, failure = broadcast_object_list(outcome)
        if failure is not None:
            raise failure
        return result

    def _begin(self) -> None:
        # Start a whole round, also on resuming. With None for its buffer, TRL would go on in the middle
        # of a new generation batch, and part of that would be acked untrained.
        self._step = 0
        self._buffered_inputs: list[Any] = []
        self._waiting.clear()
        self.version = self._on_first_process(self._open_weights)

    def _open_weights(self) -> int:
        state = trainable(self.model)
        self._weights = self.client.weights(self._weights_name, state)
        version, published = self._weights.fetch()
        if (below := self.table.info()["groups"].get("below", 0)) > version:
            raise ConflictError(
                f"table {self.table.name!r} has expired the versions below {below}, and the weights are only "
                f"at {version}: it comes from another run, so call table.clear()"
            )
        if all(torch.equal(published[name], value.cpu()) for name, value in state.items()):
            self.table.expire(max(version - self.max_staleness, 0))
            return version
        # This model does not descend from the published one, so versions do not measure their distance.
        version = self._weights.publish(state, if_version=version)
        self.table.expire(version)
        return version

    def _take_groups(self) -> list[Row]:
        vocabulary = self.model.get_input_embeddings().num_embeddings
        rewards = self.reward_func_names
        expected = Expected(rewards, self.num_generations, self.temperature, vocabulary, self.version)
        self._batch = self._held.enter_context(self._consume())
        try:
            return rows_of(self._batch, expected)
        except InvalidError:
            self._batch.release()  # at no cost, since the fault may be in the trainer's settings
            raise

    def _consume(self) -> ConsumedBatch:
        wanted = {*trl_checks.FIELDS, "env_mask", *self.reward_func_names}
        fields, deadline = (
            [name for name in self.table.fields if name in wanted],
            deadline_after(self._timeout),
        )
        while True:
            wait = min(max(deadline - time.monotonic(), 0), _REPORT_SECONDS)
            try:
                return self.table.consume(self._consumer, self._round_groups, fields=fields, timeout=wait)
            except NotReadyError as error:
                if wait < _REPORT_SECONDS:
                    raise
                logger.warning("the trainer is waiting for groups: %s", error)

    def _end_round(self, *, is_whole: bool) -> None:
        def finish() -> int:
            # Publish before the ack, which lets generators open groups. Expire after it, or these groups
            # could be counted as dropped.
            version = self._weights.publish(trainable(self.model), if_version=self.version)
            if not is_whole and self._batch is not None:
                self._batch.release()
            self._held.close()
            self.table.expire(max(version - self.max_staleness, 0))
            return version

        self.version = self._on_first_process(finish)

    # TRL's steps, on stored rows.

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        metrics, began = self._metrics["train"], time.monotonic()
        if not self._waiting:
            self._waiting.extend(self._on_first_process(self._take_groups))
            metrics["wait_time"].append(time.monotonic() - began)
        rows = [self._waiting.popleft() for _ in range(self.args.generation_batch_size)]
        start = self.accelerator.process_index * len(inputs)
        self._rows = rows[start : start + len(inputs)]
        prompts = self._tokenizer.batch_decode(
            [row.prompt_ids for row in self._rows], skip_special_tokens=True
        )
        output: dict[str, Any] = super()._generate_and_score_completions([{"prompt": p} for p in prompts])

        # TRL would take the ratio against the trainer's own model, which makes stale rows look fresh.
        output["old_per_token_logps"] = output["sampling_per_token_logps"]
        output["tool_mask"][[row.is_filler for row in self._rows]] = 0
        tokens = (output["completion_mask"] * output["tool_mask"]).sum()
        output["num_items_in_batch"] = self.accelerator.gather(tokens).sum()

        staleness = [row.staleness for row in rows if not row.is_filler]
        metrics["staleness/mean"].append(sum(staleness) / len(staleness))
        metrics["staleness/max"].append(max(staleness))
        metrics["frac_missing"].append(1 - len(staleness) / len(rows))
        return output

    def _stored_rollouts(self, *_: Any) -> dict[str, Any]:
        names = "prompt_ids", "completion_ids", "logprobs", "env_mask"
        return {name: [getattr(row, name) for row in self._rows] for name in names}

    def _calculate_rewards(self, *_: Any) -> Any:
        rewards = torch.tensor([row.rewards for row in self._rows], device=self.accelerator.device)
        return self.accelerator.gather(rewards)

    def _get_per_token_logps_and_entropies(self, *args: Any, **options: Any) -> Any:
        result = super()._get_per_token_logps_and_entropies(*args, **options)
        self._logps = result[0].detach()  # `_compute_loss` keeps them to itself
        return result

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        loss = super()._compute_loss(model, inputs)
        mask = inputs["completion_mask"] * inputs["tool_mask"]
        ratio = ((self._logps - inputs["old_per_token_logps"]) * mask).exp()
        sums = torch.stack([(ratio * mask).sum(), (ratio - 1).abs().sum(), mask.sum()])
        total, deviation, tokens = self.accelerator.reduce(sums, "sum")
        self._metrics["train"]["importance_ratio/mean"].append((total / tokens).item())
        self._metrics["train"]["importance_ratio/deviation"].append((deviation / tokens).item())
        return loss


class _Rounds(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._begin()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._trainer._step % self._trainer._round_steps == 0:
            self._trainer._end_round(is_whole=True)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._trainer._step % self._trainer._round_steps:
            self._trainer._end_round(is_whole=False)


def _end_of_turn(tokenizer: Any) -> list[int]:
    """Returns the token that ends a chat's turn, if any. TRL looks for it only if its dataset has chats."""
    # Older versions of TRL lack this, and must get as far as the check of the version.
    from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

    token = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
    return [] if token is None else [token]


def _named(name: str) -> Callable[[], None]:
    """TRL weighs and logs rewards by their functions. It never calls these: see `_calculate_rewards`."""

    def stored() -> None: ...

    stored.__name__ = name
    return stored
