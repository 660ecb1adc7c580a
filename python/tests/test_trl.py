"""The GRPO trainer, against TRL's own and against the formula."""

import gc
import math
import multiprocessing
import os
import socket
import sys

import numpy as np
import pytest
import tiny_lm
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

import replayring
from replayring import grpo
from replayring.trl import GRPOTrainer

pytestmark = pytest.mark.filterwarnings("ignore:You are using .rollout_func")


SIZE, LONGEST = 4, 20


def config(folder, **changes):
    """One step of plain gradient descent on two groups, so that a weight's change is its gradient."""
    settings = {
        "max_steps": 1,
        "num_generations": SIZE,
        "per_device_train_batch_size": 2 * SIZE,
        "max_completion_length": LONGEST,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return trl.GRPOConfig(str(folder), **settings | changes)


def rollouts(model, count, *, size=SIZE, temperature=1.0, seed=0):
    """Returns scored groups, with prompts and completions of several lengths, some of them truncated."""
    torch.manual_seed(seed)
    rng, groups = np.random.default_rng(seed), []
    for i in range(count):
        prompt = rng.integers(4, len(tiny_lm.TOKENS), 2 + i).tolist()
        stop = [tiny_lm.EOS]
        rows = grpo.generate(
            model, prompt, size, max_completion_length=LONGEST, stop=stop, temperature=temperature
        )
        groups.append(rows | {"reward": rng.normal(size=size).astype(np.float32)})
    return groups


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()  # each run collects garbage, which would otherwise take most of its time
    yield tiny_lm.save(tmp_path_factory.mktemp("model"))
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.fixture
def model(folder):
    return tiny_lm.load(folder)


def create(client, name="rollouts", size=SIZE, max_open=None, **options):
    groups = {"size": size, "min": 2} | ({"max_open": max_open} if max_open else {})
    return grpo.create_table(client, name, groups=groups, capacity=128, scorers=[], **options)


@pytest.fixture
def table(client):
    return create(client)


@pytest.fixture
def make(client, table, folder, tmp_path):
    """Makes a trainer that fails at once if it lacks groups. Keywords that are not its own are settings."""

    def make(model=folder, **given):
        own = "table", "rewards", "max_staleness", "callbacks", "peft_config", "eval_dataset", "reward_funcs"
        options = {"table": table} | {name: given.pop(name) for name in own if name in given}
        return GRPOTrainer(model, args=config(tmp_path, **given), client=client, timeout=0, **options)

    return make


def store(table, groups, version=0):
    """Appends the groups' rows in turns, as several generators would."""
    ids = table.open(len(groups), version=version)
    for row in range(max(len(rows["logprobs"]) for rows in groups)):
        for group, rows in zip(ids, groups, strict=True):
            if row < len(rows["logprobs"]):
                table.append({name: column[row : row + 1] for name, column in rows.items()}, group=group)
    table.seal(ids)
    return ids


def column(groups, name):
    return [np.asarray(value).tolist() for rows in groups for value in rows[name]]


def own_trainer(folder, args, groups, rewards=("reward",), **options):
    """TRL's trainer, given the same completions in the same order."""
    names = "prompt_ids", "completion_ids", "logprobs", "env_mask", *rewards
    left = {name: iter(column(groups, name)) for name in names if name in groups[0]}
    return trl.GRPOTrainer(
        folder,
        [lambda name=name, **given: given[name] for name in rewards],
        args,
        Dataset.from_dict({"prompt": [""] * len(groups)}),
        rollout_func=lambda prompts, _: {name: [next(left[name]) for _ in prompts] for name in left},
        **options,
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def trained(trainer):
    """Trains, and returns the losses and the change of each weight."""
    before = {name: value.clone() for name, value in grpo.trainable(trainer.model).items()}
    trainer.train()
    change = {name: value - before[name] for name, value in grpo.trainable(trainer.model).items()}
    assert max(value.abs().max() for value in change.values()) > 1e-3
    return logged(trainer, "loss"), change


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


def figures(table):
    info = table.consumer("train").info()
    return {name: info[name] for name in ("available", "leased", "finished")}


def older(folder):
    model = tiny_lm.load(folder)
    torch.manual_seed(1)
    for value in grpo.trainable(model).values():
        value += 0.03 * torch.randn_like(value)
    return model


HALVES = {"per_device_train_batch_size": SIZE, "steps_per_generation": 2}
TWICE = {"num_iterations": 2, "max_steps": 2}
SETTINGS = [
    {},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "temperature": 0.7},
    {"per_device_train_batch_size": SIZE, "steps_per_generation": 1, "gradient_accumulation_steps": 2},
    HALVES | {"num_iterations": 2, "max_steps": 4, "beta": 0.5},
    {"mask_truncated_completions": True, "scale_rewards": "batch"},
    {"loss_type": "grpo", "importance_sampling_level": "sequence", "scale_rewards": "none"} | TWICE,
    {"off_policy_mask_threshold": 0.001, "top_entropy_quantile": 0.5, "entropy_coef": 0.1} | TWICE,
    *({"loss_type": kind} | TWICE for kind in ("bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(map(str, settings.values())))
def test_fresh_groups_train_as_in_trls_own_trainer(make, table, model, folder, tmp_path, settings):
    groups = rollouts(model, 2, temperature=settings.get("temperature", 1.0))
    store(table, groups)
    trainer = make(**settings)
    trainer.eos_token_ids.remove(tiny_lm.END_OF_TURN)  # the other trainer's prompts are no conversations
    assert_same(trained(trainer), trained(own_trainer(folder, config(tmp_path, **settings), groups)))
    assert logged(trainer, "importance_ratio/deviation")[0] < 1e-5
    assert 0 < logged(trainer, "completions/clipped_ratio")[0] < 1
    assert (figures(table), trainer.version) == ({"available": 0, "leased": 0, "finished": 2}, 1)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_several_rewards_nans_and_tool_tokens_count_as_in_trl(
    make, client, model, folder, tmp_path, aggregation
):
    groups, rewards = rollouts(model, 2), ["reward", "style"]
    for rows in groups:
        rows["style"], rows["reward"][0] = np.float32([math.nan, math.nan, 1, 3]), math.nan
        rows["env_mask"] = [np.arange(len(ids)) % 3 != 1 for ids in rows["completion_ids"]]
        for logprobs in rows["logprobs"]:
            logprobs[1::3] = math.nan
    store(table := create(client, "two", rewards=rewards), groups)
    settings = {"reward_weights": [1, 0.5], "multi_objective_aggregation": aggregation}
    ours = trained(make(table=table, rewards=rewards, **settings))
    assert_same(ours, trained(own_trainer(folder, config(tmp_path, **settings), groups, rewards)))


def formula(model, groups):
    """Returns the clipped loss over all tokens, a step of descent on it, and the tokens' ratios."""
    terms, ratios = [], []
    for rows in groups:
        advantages = (rows["reward"] - rows["reward"].mean()) / (rows["reward"].std(ddof=1) + 1e-4)
        for i, advantage in enumerate(advantages.tolist()):
            prompt, completion = rows["prompt_ids"][i].tolist(), rows["completion_ids"][i].tolist()
            logps = model(torch.tensor([prompt + completion])).logits[0].log_softmax(-1)
            for t, token in enumerate(completion):
                ratio = (logps[len(prompt) + t - 1, token] - float(rows["logprobs"][i][t])).exp()
                terms.append(-min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
                ratios.append(ratio.item())
    loss = torch.stack(terms).mean()
    loss.backward()
    change = {name: -0.1 * value.grad for name, value in model.named_parameters()}
    return ([loss.item()], change), np.array(ratios)


def test_stale_rows_give_a_ratio_other_than_1(make, table, model, folder):
    groups = rollouts(older(folder), 2)
    store(table, groups)
    trainer, (expected, ratios) = make(), formula(model, groups)
    assert_same(trained(trainer), expected)
    assert logged(trainer, "importance_ratio/mean") == pytest.approx([ratios.mean()], rel=1e-4)
    assert logged(trainer, "importance_ratio/deviation") == pytest.approx([abs(ratios - 1).mean()], rel=1e-3)
    assert abs(ratios - 1).mean() > 0.05
    assert logged(trainer, "clip_ratio/region_mean")[0] > 0


def test_a_short_group_trains_on_just_the_rows_that_it_has(make, table, model, folder):
    groups = rollouts(older(folder), 1, size=2) + rollouts(model, 1, size=3, seed=1)
    store(table, groups)
    trainer = make(per_device_train_batch_size=1, gradient_accumulation_steps=8)
    assert_same(trained(trainer), formula(model, groups)[0])
    assert logged(trainer, "frac_missing") == [3 / 8]
    assert logged(trainer, "reward") == pytest.approx([np.mean(column(groups, "reward"))])


def test_a_chat_templates_end_of_turn_is_no_truncation(make, table, model):
    groups = rollouts(model, 2)
    for rows in groups:
        for ids in rows["completion_ids"]:
            ids[-1] = tiny_lm.END_OF_TURN
    store(table, groups)
    trained(trainer := make(mask_truncated_completions=True))
    assert logged(trainer, "completions/clipped_ratio") == [0]


class AfterEachStep(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_log(self, args, state, control, **_):
        self.function(state.global_step)


def test_groups_are_acked_only_after_their_last_step(make, table, model):
    store(table, rollouts(model, 4))
    seen = {}
    watch = AfterEachStep(lambda step: seen.setdefault(step, (trainer.version, *figures(table).values())))
    trainer = make(**HALVES, max_steps=3, max_staleness=2, callbacks=[watch])
    trainer.train()
    assert seen == {1: (0, 2, 2, 0), 2: (1, 2, 0, 2), 3: (1, 0, 2, 2)}
    assert (figures(table), trainer.version) == ({"available": 2, "leased": 0, "finished": 2}, 2)


@pytest.mark.parametrize(("error", "left"), [(KeyboardInterrupt, 2), (MemoryError, 0)])
def test_a_trainer_that_stops_gives_its_groups_back_and_only_a_failure_counts(
    make, table, model, error, left
):
    def stop(_):
        raise error

    store(table, rollouts(model, 2))
    for _ in range(3):
        assert figures(table) == {"available": 2, "leased": 0, "finished": 0}
        with pytest.raises(error):
            make(**HALVES, max_steps=2, callbacks=[AfterEachStep(stop)]).train()
    assert figures(table) == {"available": left, "leased": 0, "finished": 0}


def test_groups_past_the_bound_on_staleness_are_dropped(make, table, model):
    store(table, rollouts(model, 7))
    trainer = make(max_steps=9, max_staleness=2)
    with pytest.raises(replayring.NotReadyError):
        trainer.train()
    assert logged(trainer, "staleness/max") == [0, 1, 2]
    assert (table.info()["dropped"]["stale"], figures(table)["finished"]) == (SIZE, 6)


@pytest.mark.parametrize(("step", "version", "stale"), [(2, 1, 0), (1, 2, 2 * SIZE)])
def test_a_resumed_trainer_starts_a_whole_round(make, table, model, tmp_path, step, version, stale):
    """Checkpoint 2 is the published version. Checkpoint 1 is half a round older."""
    store(table, rollouts(model, 2))
    make(**HALVES, max_steps=2, save_strategy="steps", save_steps=1).train()
    store(table, rollouts(model, 2, seed=1), version=1)
    checkpoint = tmp_path / f"checkpoint-{step}"
    groups = rollouts(tiny_lm.load(checkpoint), 2, seed=1)
    seen = []

    class Watch(TrainerCallback):
        def on_train_begin(self, *_, **__):
            assert trainer.version == version
            store(table, groups, version)

        def on_step_end(self, *_, **__):
            seen.append(figures(table)["finished"])

    trainer = make(**HALVES, max_steps=step + 2)
    trainer.add_callback(Watch())
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert (seen, trainer.version) == ([2, 4], version + 1)
    assert table.info()["dropped"]["stale"] == stale
    if stale:
        assert logged(trainer, "importance_ratio/deviation")[step] < 1e-5


def lora():
    return LoraConfig(r=2, target_modules=["v_proj", "down_proj"], task_type="CAUSAL_LM")


@pytest.mark.parametrize("kind", ["tied", "peft", "autocast", "bfloat16"])
def test_a_generator_that_follows_the_weights_gives_a_ratio_of_1(make, client, table, folder, kind):
    options = {
        "tied": {},
        "peft": {"peft_config": lora(), "beta": 0.1},
        "autocast": {"bf16": True},
        "bfloat16": {"model_init_kwargs": {"dtype": "bfloat16"}},
    }[kind]
    model = get_peft_model(tiny_lm.load(folder), lora()) if kind == "peft" else tiny_lm.load(folder)
    policy = grpo.Policy(client, table, model)

    class Generate(TrainerCallback):
        def on_step_begin(self, *_, **__):
            for seed in range(2):
                group = policy.open(timeout=0)
                table.append(rollouts(model, 1, seed=seed)[0], group=group)

    trainer = make(max_steps=2, max_staleness=0, learning_rate=1, callbacks=[Generate()], **options)
    trained(trainer)
    assert max(logged(trainer, "importance_ratio/deviation")) < (1e-5 if kind in ("tied", "peft") else 0.02)
    assert policy.refresh()
    for name, value in trainer.model.state_dict().items():
        assert torch.equal(value.float(), model.state_dict()[name])
    published = client.weights("policy").fetch().state
    assert "lm_head.weight" not in published
    if kind == "peft":
        assert all("lora" in name for name in published)
        assert logged(trainer, "kl")[1] > 0
        with pytest.raises(replayring.InvalidError, match="PEFT adapter"):
            grpo.Policy(client, table, tiny_lm.load(folder)).refresh()


def test_a_generator_waits_for_weights_and_for_room(client, model):
    table = create(client, max_open=1)
    policy = grpo.Policy(client, table, model)
    with pytest.raises(replayring.NotReadyError, match="no trainer has published"):
        policy.open(timeout=0)
    weights = client.weights("policy", grpo.trainable(model))
    policy.open()
    with pytest.raises(replayring.NotReadyError):
        policy.open(timeout=0.01)
    table.expire(weights.publish(grpo.trainable(model)))
    assert (policy.open(), policy.version) == (1, 1)
    table.expire(5)  # as if the weights had been deleted and made again
    with pytest.raises(replayring.AbortedError):
        policy.open()


def train_as_one_of_two(make, rank, meeting):
    """Trains for two rounds. Both processes then hear that there are no groups for a third."""
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    torch.distributed.init_process_group("gloo", meeting.as_uri(), rank=int(rank), world_size=2)
    trainer = make(per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=3)
    with pytest.raises(replayring.NotReadyError):
        trainer.train()
    assert (trainer.accelerator.num_processes, trainer.version) == (2, 2)
    torch.distributed.destroy_process_group()


def test_two_processes_train_as_one_does(make, client, table, model, tmp_path):
    groups = rollouts(model, 5) + rollouts(model, 1, size=2, seed=1)
    store(table, groups)
    fork = multiprocessing.get_context("fork")  # spares each process the import of torch
    ranks = [fork.Process(target=train_as_one_of_two, args=(make, rank, tmp_path / "ranks")) for rank in "01"]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    assert figures(table) == {"available": 0, "leased": 0, "finished": 6}
    for part in groups[:3], groups[3:]:
        model.zero_grad()
        for name, change in formula(model, part)[0][1].items():
            model.get_parameter(name).data += change
    assert_same(client.weights("policy").fetch().state, grpo.trainable(model))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temperature": [0.5]}, "temperature 0.5, and the trainer's is 1"),
        ({"reward": [math.inf]}, "infinite reward"),
        ({"prompt_ids": [np.int32([])]}, "empty prompt"),
        ({"prompt_ids": [np.int32([999])]}, "vocabulary of 43"),
        ({"completion_ids": [np.int32([5])], "logprobs": [np.float32([0.3])]}, "logprobs that are positive"),
        ({"completion_ids": [np.int32([5])], "logprobs": [np.float32([math.nan])]}, "logprobs"),
        ({}, "version 3, and the trainer's weights have only 0"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_named_and_nothing_is_lost(make, table, model, change, words):
    good, bad = rollouts(model, 2)
    store(table, [good])
    store(table, [bad | {name: value * SIZE for name, value in change.items()}], version=0 if change else 3)
    trainer = make()
    for _ in range(3):
        with pytest.raises(replayring.InvalidError, match=f"row 4 of group 1 .*{words}"):
            trainer.train()
    assert (figures(table), trainer.version) == ({"available": 2, "leased": 0, "finished": 0}, 0)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"max_steps": -1}, "set max_steps"),
        ({"max_staleness": -1}, "max_staleness"),
        ({"top_p": 0.9}, "top_p is 0.9"),
        ({"use_vllm": True}, "use_vllm"),
        ({"eval_strategy": "steps"}, "evaluate in another process"),
        ({"eval_dataset": []}, "evaluate in another process"),
        ({"reward_funcs": [len]}, "scorers write"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "one must divide the other"),
        ({"num_generations": 2}, "groups of 4, and num_generations is 2"),
        ({"rewards": ["style"]}, "lacks the fields"),
        ({"rewards": ["logprobs"]}, "one number"),
        ({"model_init_kwargs": {"attention_dropout": 0.1}}, "attention_dropout is 0.1"),
        ({"peft_config": LoraConfig(lora_dropout=0.1)}, "disable_dropout=True"),
    ],
)
def test_settings_that_would_go_wrong_are_refused(make, client, given, words):
    with pytest.raises(replayring.InvalidError, match=words):
        make(**given)
    assert client.variables() == []


def test_tables_that_would_go_wrong_and_evaluation_are_refused(make, client, table, model):
    with pytest.raises(replayring.InvalidError, match="max_open 1, and the trainer takes 2"):
        make(table=create(client, "narrow", max_open=1))
    with pytest.raises(replayring.InvalidError, match="defined twice"):
        create(client, "twice", fields={"reward": "string"})
    with pytest.raises(replayring.InvalidError, match="evaluate in another process"):
        make().evaluate()
    table.expire(5)
    with pytest.raises(replayring.ConflictError, match="another run"):
        make().train()

    def other(name, **consumer):
        fields = {"reward": {"dtype": "float32", "late": True}, "temperature": "float32"}
        fields |= {key: table.info()["fields"][key] for key in ("prompt_ids", "completion_ids", "logprobs")}
        axes = {axis: {"capacity": 2048} for axis in ("prompt_tokens", "completion_tokens")}
        definition = {"fields": fields, "ragged": axes, "groups": {"size": SIZE}}
        return client.create_table(name, capacity=64, consumers={"train": consumer}, **definition)

    with pytest.raises(replayring.InvalidError, match="by group, with a lease"):
        make(table=other("unleased", by="group"))
    hasty = other("hasty", by="group", lease="60s", needs=[])
    store(hasty, [{name: rows[name] for name in rows if name != "reward"} for rows in rollouts(model, 2)])
    with pytest.raises(replayring.InvalidError, match=r"lacks \['reward'\]"):
        make(table=hasty).train()


def test_another_version_of_trl_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.2.0")
    monkeypatch.delitem(sys.modules, "replayring.trl")
    with pytest.raises(ImportError, match=r"supports TRL .*1\.21, and 1\.2\.0 is installed"):
        __import__("replayring.trl")


def test_generated_rows_end_at_a_stop_token_or_at_the_greatest_length(model):
    rows = grpo.generate(model, [5, 6], 32, max_completion_length=LONGEST, stop=[1, 7])
    ends = [np.isin(ids, [1, 7]) for ids in rows["completion_ids"]]
    assert not any(stops[:-1].any() for stops in ends)
    assert {(stops[-1] or len(stops)) for stops in ends} == {True, LONGEST}
