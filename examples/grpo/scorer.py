"""Writes each completion's reward."""

import os
import signal

from examples.grpo import service


def reward(completion: str, answer: str) -> float:
    """Gives half for the right answer alone, and half for the share of the text that is digits."""
    text = completion.strip()
    return 0.5 * (text == answer) + 0.5 * sum(map(str.isdigit, text)) / max(len(text), 1)


def main() -> None:
    parser = service.command_line(__doc__)
    parser.add_argument("--die-at", type=int, help="be killed while holding the row with this id")
    options = parser.parse_args()
    _, table = service.connect(options)
    while True:
        with table.consume("score", 64, at_least=1, fields=["completion", "answer"]) as batch:
            if options.die_at is not None and batch.ids.max() >= options.die_at:
                print(f"killing the scorer, which holds {len(batch.ids)} rows", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            batch.ack({"reward": list(map(reward, batch["completion"], batch["answer"]))})


if __name__ == "__main__":
    main()
