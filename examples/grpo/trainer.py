"""Trains on the scored groups, and publishes its weights after each step."""

from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

from examples.grpo import service
from replayring.trl import GRPOTrainer


class Report(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "reward" in (logs := given["logs"]):
            age, distance = logs["staleness/max"], logs["importance_ratio/deviation"]
            line = f"step {state.global_step:4}  reward {logs['reward']:.3f}  staleness {age:.0f}"
            print(f"{line}  |ratio - 1| {distance:.5f}", flush=True)


def main() -> None:
    options = service.command_line(__doc__).parse_args()
    client, table = service.connect(options)
    args = GRPOConfig(
        options.output,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        num_generations=options.size,
        per_device_train_batch_size=options.size,
        gradient_accumulation_steps=options.groups,
        max_completion_length=options.tokens,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # as in the generators, so that only staleness moves the ratio
        seed=options.seed,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        options.model,
        args=args,
        client=client,
        table=table,
        max_staleness=options.max_staleness,
        callbacks=[Report()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
