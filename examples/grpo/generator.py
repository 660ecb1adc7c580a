"""Asks the newest policy for sums, and appends a group of its completions for each."""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.grpo import service
from replayring import grpo


def main() -> None:
    options = service.command_line(__doc__).parse_args()
    client, table = service.connect(options)
    torch.manual_seed(options.seed)
    rng = random.Random(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, device_map=device)
    policy = grpo.Policy(client, table, model)
    while True:
        a, b = rng.randrange(10), rng.randrange(10)
        chat = [{"role": "user", "content": f"What is {a} + {b}? Reply with only the number."}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        group = policy.open()
        rows = grpo.generate(
            model,
            prompt["input_ids"],
            options.size,
            max_completion_length=options.tokens,
            stop=[tokenizer.eos_token_id],
        )
        texts = tokenizer.batch_decode(rows["completion_ids"], skip_special_tokens=True)
        table.append({**rows, "completion": texts, "answer": [str(a + b)] * options.size}, group=group)


if __name__ == "__main__":
    main()
