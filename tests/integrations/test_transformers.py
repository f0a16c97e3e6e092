"""`FlatstepTrainer` and `FlatstepMixin`, compared with the single-process reference loop."""

import os
from functools import partial

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from support.fixtures import BASES, assert_identical, flatten_tensors
from support.loops import (
    LOOP_CONFIGS,
    NO_OVERFLOW_CONFIG,
    LoopConfig,
    inject_nan,
    run_reference_loop,
)
from support.meters import add_meters, assert_meters_equal, update_meters
from support.methods import METHODS_BY_NAME
from support.ranks import AuxiliarySampler, assert_ranks_match
from transformers.distributed import DistributedConfig

import flatstep
from flatstep.integrations.transformers import FlatstepMixin, FlatstepTrainer

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::torch.utils.data")
transformers.logging.set_verbosity_error()

TOKENS = torch.randint(20, (28, 6), generator=torch.Generator().manual_seed(2))
# Each row has a different number of labeled tokens.
LABELS = TOKENS.masked_fill(torch.arange(6) > 1 + torch.arange(28)[:, None] % 5, -100)
ROWS = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]


def create_language_model(lora=False, dropout=0.0):
    torch.manual_seed(1)
    model_config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=dropout,
        initializer_range=0.3,
    )
    model = transformers.LlamaForCausalLM(model_config).train()
    return add_lora(model) if lora else model


def add_lora(model):
    torch.manual_seed(2)
    adapters = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters)


def wrap_optimizer(name, base, model, shard=(0, 1), **options):
    def compute_auxiliary_loss(batch):
        return model((batch.abs() * 4).long()).logits.float().square().mean()

    return METHODS_BY_NAME[name](
        base, model, loss_fn=compute_auxiliary_loss, sample=AuxiliarySampler(*shard), **options
    )


def create_optimizers(name, model, **options):
    trainable = [param for param in model.parameters() if param.requires_grad]
    opt = wrap_optimizer(name, BASES["momentum"](trainable), model, **options)
    return opt, torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)


def create_trainer(model, config, arguments=None, trainer_class=FlatstepTrainer, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": config.micro_batch_count,
        "max_grad_norm": config.max_grad_norm or 0,
        "bf16": config.autocast_dtype == torch.bfloat16,
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = transformers.Seq2SeqTrainingArguments(**defaults | (arguments or {}))
    trainer = trainer_class(model, arguments, train_dataset=ROWS, **options)
    if config.autocast_dtype == torch.float16:  # Accelerate creates a scaler only on a GPU
        trainer.accelerator.scaler = config.create_scaler()
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        trainer.autocast_smart_context_manager = config.create_autocast
    return trainer


def train_reference(model, config, opt, scheduler):
    def count_tokens(group):
        return sum((LABELS[part, 1:] != -100).sum() for part in group)

    def compute_loss_term(rows, group):
        return model(TOKENS[rows], labels=LABELS[rows], num_items_in_batch=count_tokens(group)).loss

    def get_weight(rows, group):
        return float(count_tokens([rows]) / count_tokens(group))

    if config.autocast_dtype == torch.bfloat16:  # Accelerate wraps forward in autocast
        model.forward = config.create_autocast()(model.forward)
    groups = config.group_batches(torch.arange(28).split(4)) * 2
    losses = run_reference_loop(
        model, opt, scheduler, config, groups, compute_loss_term, get_weight
    )
    return flatten_tensors(model.parameters()), losses


@pytest.mark.parametrize("config", LOOP_CONFIGS)
@pytest.mark.sample_variants(2)
def test_weights_and_logged_losses_match_reference_loop(method, config):
    model, reference, config = (
        create_language_model(),
        create_language_model(),
        LOOP_CONFIGS[config],
    )
    trainer = create_trainer(model, config, optimizers=create_optimizers(method.name, model))
    trainer.train()
    weights, losses = train_reference(reference, config, *create_optimizers(method.name, reference))
    torch.testing.assert_close(flatten_tensors(model.parameters()), weights)
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.sample_variants(1)
def test_lora_with_activation_checkpointing_matches_reference_loop(method, reentrant):
    model, reference, config = (
        create_language_model(lora=True),
        create_language_model(lora=True),
        LoopConfig(3, 0.3),
    )
    arguments = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    create_trainer(
        model, config, arguments, optimizers=create_optimizers(method.name, model)
    ).train()
    weights, _ = train_reference(reference, config, *create_optimizers(method.name, reference))
    torch.testing.assert_close(flatten_tensors(model.parameters()), weights)


def test_default_optimizer_is_wrapped_and_resumes_exactly(method):
    def train_weights(resume=None):
        model = create_language_model(dropout=0.2)
        arguments = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01}
        wrapper = partial(wrap_optimizer, method.name, every=2)
        trainer = create_trainer(model, LoopConfig(3, 0.3), arguments, method=wrapper)
        trainer.train(resume)
        assert isinstance(trainer.optimizer.optimizer.base, torch.optim.AdamW)
        return flatten_tensors(model.parameters())

    assert_identical(train_weights(), train_weights("out/checkpoint-1"))


def test_rho_zero_equals_plain_trainer():
    def train_weights(**options):
        model = create_language_model(dropout=0.2)
        create_trainer(model, LoopConfig(3, 0.3), {"learning_rate": 0.01}, **options).train()
        return flatten_tensors(model.parameters())

    expected = train_weights(trainer_class=transformers.Trainer)
    assert_identical(train_weights(method=partial(flatstep.SAM, rho=0)), expected)
    assert not torch.equal(train_weights(), expected)


def test_mixin_counts_subclass_logs_once(method):
    class CountingTrainer(transformers.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **options):
            self.batch_sizes["train"]["rows"].append(len(inputs["labels"]))
            self.log({"extra": 1})
            return super().compute_loss(model, inputs, **options)

    class FlatstepCountingTrainer(FlatstepMixin, CountingTrainer):
        pass

    trainer = create_trainer(
        create_language_model(),
        LoopConfig(3),
        trainer_class=FlatstepCountingTrainer,
        method=partial(wrap_optimizer, method.name),
    )
    trainer.batch_sizes = {"train": {"rows": []}}
    trainer.train()
    assert trainer.batch_sizes["train"]["rows"] == [4] * 14
    assert sum("extra" in entry for entry in trainer.state.log_history) == 14


def test_plain_trainer_raises(method):
    model = create_language_model()
    trainer = create_trainer(
        model,
        LoopConfig(),
        trainer_class=transformers.Trainer,
        optimizers=create_optimizers(method.name, model),
    )
    with pytest.raises(RuntimeError, match="FlatstepTrainer"):
        trainer.train()


def train_with_ddp(name, output_directory):
    model = create_language_model()
    optimizers = create_optimizers(name, model, shard=(int(os.environ["RANK"]), 2))
    arguments = {"per_device_train_batch_size": 2, "output_dir": output_directory}
    trainer = create_trainer(model, LoopConfig(3, 0.3), arguments, optimizers=optimizers)
    trainer.train()
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return flatten_tensors(model.parameters())


def test_two_ranks_with_uneven_token_counts_match_one_process(two_ranks, method, tmp_path):
    model = create_language_model()
    weights, _ = train_reference(model, LoopConfig(3, 0.3), *create_optimizers(method.name, model))
    assert_ranks_match(two_ranks(train_with_ddp, method.name, str(tmp_path)), weights)


def test_composed_method_matches_reference_loop(two_ranks, composed_method, tmp_path):
    name, config = composed_method.name, LoopConfig(3, 0.3)
    model, reference = create_language_model(), create_language_model()
    expected, _ = train_reference(reference, config, *create_optimizers(name, reference))
    create_trainer(model, config, optimizers=create_optimizers(name, model)).train()
    torch.testing.assert_close(flatten_tensors(model.parameters()), expected)
    assert_ranks_match(two_ranks(train_with_ddp, name, str(tmp_path)), expected)


def test_measurements_are_logged_with_loss():
    def get_logged_curvatures(logging_steps):
        method = partial(flatstep.SAM, measure_every=2)
        trainer = create_trainer(
            create_language_model(), LoopConfig(2), {"logging_steps": logging_steps}, method=method
        )
        trainer.train()
        return [row.get("flatstep/curvature") for row in trainer.state.log_history if "loss" in row]

    curvatures = get_logged_curvatures(1)
    assert [value is not None for value in curvatures] == [True, False] * 4
    assert get_logged_curvatures(4) == pytest.approx(
        [(curvatures[0] + curvatures[2]) / 2, (curvatures[4] + curvatures[6]) / 2]
    )


def test_logged_grad_norm_is_from_first_pass(method):
    model, reference = create_language_model(), create_language_model()
    trainer = create_trainer(
        model,
        LoopConfig(2, 0.01),
        {"max_steps": 1},
        optimizers=create_optimizers(method.name, model),
    )
    trainer.train()
    opt, _ = create_optimizers(method.name, reference)
    grad_norms = []

    def closure():
        (loss := reference(TOKENS[:8], labels=LABELS[:8]).loss).backward()
        grad_norms.append(flatten_tensors(p.grad for p in reference.parameters()).norm().item())
        return loss

    opt.step(closure)
    assert trainer.state.log_history[0]["grad_norm"] == pytest.approx(grad_norms[0], rel=1e-4)


def get_trainable_weights(model):
    return flatten_tensors(param for param in model.parameters() if param.requires_grad)


def train_sharded_lora(name, directory):
    model = transformers.LlamaForCausalLM.from_pretrained(
        directory / "model", distributed_config=DistributedConfig(fsdp_size=2)
    )
    model = add_lora(model)
    optimizers = create_optimizers(name, model, shard=(int(os.environ["RANK"]), 2))
    arguments = {"per_device_train_batch_size": 2, "output_dir": str(directory)}
    create_trainer(model, LoopConfig(3, 0.3), arguments, optimizers=optimizers).train()
    return get_trainable_weights(model)


def test_lora_on_model_sharded_at_load_time_matches_one_process(two_ranks, method, tmp_path):
    (model := create_language_model()).save_pretrained(tmp_path / "model")
    model = add_lora(model)
    train_reference(model, LoopConfig(3, 0.3), *create_optimizers(method.name, model))
    results = two_ranks(train_sharded_lora, method.name, tmp_path)
    assert_ranks_match(results, get_trainable_weights(model))


class NaNTrainer(FlatstepTrainer):
    def compute_loss(self, model, inputs, **options):
        batch_index = TOKENS.tolist().index(inputs["input_ids"][0].tolist()) // 4
        return inject_nan(super().compute_loss(model, inputs, **options), batch_index)


def create_nan_trainer(method, config, trainer_class=NaNTrainer):
    model = create_language_model()
    optimizers = create_optimizers(method.name, model)
    return create_trainer(
        model, config, {"num_train_epochs": 1}, trainer_class, optimizers=optimizers
    )


@pytest.mark.filterwarnings("ignore:flatstep skipped")
@pytest.mark.parametrize("micro_batch_count", [1, 3])
@pytest.mark.sample_variants(1)
def test_trainer_meters_advance_once(method, micro_batch_count):
    class MeteredTrainer(NaNTrainer):
        def compute_loss(self, model, inputs, **options):
            update_meters(self, len(inputs["labels"]))
            return super().compute_loss(model, inputs, **options)

    trainer = add_meters(create_nan_trainer(method, LoopConfig(micro_batch_count), MeteredTrainer))
    trainer.train()
    assert trainer.optimizer.optimizer.skipped_steps == method.closure_call_count
    assert_meters_equal(trainer, len(ROWS))


@pytest.mark.filterwarnings("ignore:flatstep skipped")
def test_nan_loss_keeps_loss_scale(method):
    trainer = create_nan_trainer(method, NO_OVERFLOW_CONFIG)
    trainer.train()
    assert trainer.optimizer.optimizer.skipped_steps == method.closure_call_count
    assert trainer.accelerator.scaler.get_scale() == NO_OVERFLOW_CONFIG.loss_scale
    assert get_trainable_weights(trainer.model).isfinite().all()
