"""What the GRPO trainer refuses: versions of TRL, settings and tables with which it would go wrong."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from .._errors import InvalidError
from .._table import Table

# The trainer overrides private methods of TRL's. Add a version once test_trl.py has passed with it.
SUPPORTED = ("1.20", "1.21")

FIELDS = ("prompt_ids", "completion_ids", "logprobs", "temperature")

_GENERATORS = "generators choose the prompts and make the completions"
_SCORERS = "scorers write the rewards"
EVALUATION = "evaluate in another process, which loads the published weights with replayring.grpo.Policy"
_ARGUMENTS = {
    "train_dataset": _GENERATORS,
    "rollout_func": _GENERATORS,
    "tools": _GENERATORS,
    "environment_factory": _GENERATORS,
    "reward_funcs": _SCORERS,
    "reward_processing_classes": _SCORERS,
    "eval_dataset": EVALUATION,
}

_WHOLE_SOFTMAX = "the importance ratio needs tokens that were sampled from the whole softmax"
_SETTINGS: dict[str, tuple[Collection[Any], str]] = {
    "use_vllm": ([False], _GENERATORS),
    "generation_kwargs": ([None, {}], _GENERATORS),
    "top_p": ([1.0], _WHOLE_SOFTMAX),
    "top_k": ([0, None], _WHOLE_SOFTMAX),
    "min_p": ([None, 0.0], _WHOLE_SOFTMAX),
    "repetition_penalty": ([1.0], _WHOLE_SOFTMAX),
    "neftune_noise_alpha": ([None], "its noise would enter the importance ratio"),
    "eval_strategy": (["no"], EVALUATION),
    "eval_on_start": ([False], EVALUATION),
}


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        raise ImportError(
            f"replayring.trl supports TRL {' and '.join(SUPPORTED)}, and {version} is installed: "
            f"pip install 'trl=={SUPPORTED[-1]}.*'"
        )


def check_settings(args: Any, arguments: Mapping[str, Any]) -> None:
    """Checks a GRPOConfig, and the arguments that are passed on to TRL's trainer."""
    for name, reason in _ARGUMENTS.items():
        if name in arguments:
            raise InvalidError(f"this trainer takes no {name}: {reason}")
    for name, (allowed, reason) in _SETTINGS.items():
        if getattr(args, name) not in allowed:
            raise InvalidError(f"{name} is {getattr(args, name)!r}, want its default: {reason}")
    if args.max_steps <= 0:
        raise InvalidError("set max_steps: a table has no length to count epochs by")
    uses, accumulation = args.steps_per_generation * args.num_iterations, args.gradient_accumulation_steps
    if uses % accumulation and accumulation % uses:
        raise InvalidError(
            f"steps_per_generation * num_iterations is {uses} and gradient_accumulation_steps is "
            f"{accumulation}: one must divide the other, so that groups are finished at an optimizer step"
        )


def check_model(trainer: Any) -> None:
    """Checks the model as TRL has set it up."""
    parallelism = trainer.accelerator.parallelism_config
    if (
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or (parallelism and parallelism.tp_size > 1)
        or any(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters())
    ):
        raise InvalidError(
            "DeepSpeed, FSDP and tensor parallelism are not supported: the first process publishes the "
            "weights, so it must hold them whole. Use DDP"
        )
    for name, module in trainer.model.named_modules():
        if isinstance(module, torch.nn.Dropout) and module.p > 0:
            raise InvalidError(f"{name} would add noise to the importance ratio: set disable_dropout=True")
        for key, rate in vars(module).items():  # disable_dropout leaves these alone
            if key.endswith("dropout") and isinstance(rate, float) and rate > 0:
                raise InvalidError(
                    f"{name}.{key} is {rate}, which would add noise to the importance ratio: "
                    "set it to 0 in the model's configuration"
                )


def check_table(table: Table, consumer: str, rewards: Sequence[str], size: int, groups: int) -> None:
    """Checks that the table can give `groups` groups of up to `size` rows at once, and only once."""
    where, info = f"table {table.name!r}", table.info()
    if missing := [name for name in (*FIELDS, *rewards) if name not in table.fields]:
        raise InvalidError(f"{where} lacks the fields {missing}: see replayring.grpo.create_table")
    if shaped := [name for name in rewards if table.fields[name].shape or table.fields[name].ragged]:
        raise InvalidError(f"{where}: the rewards {shaped} must each be one number for a row")
    reader = table.consumer(consumer).info()
    if reader.get("by") != "group" or not reader.get("lease") or reader.get("passes", 1) != 1:
        raise InvalidError(
            f"{where}: consumer {consumer!r} must be by group, with a lease and one pass. "
            "To train on a group several times, set num_iterations"
        )
    if info["groups"]["size"] != size:
        raise InvalidError(f"{where} has groups of {info['groups']['size']}, and num_generations is {size}")
    if (most := info["groups"].get("max_open") or groups) < groups:
        raise InvalidError(f"{where} has max_open {most}, and the trainer takes {groups} groups at once")
