"""A step runs all passes, returns the first loss and restores the parameters."""

import itertools

import pytest
import torch
from support.fixtures import (
    BASES,
    TrainingFixture,
    assert_identical,
    create_smooth_model,
    flatten_tensors,
)
from support.methods import AuxiliaryLoss

import flatstep


def test_step_runs_every_pass_and_returns_the_first_loss(method):
    fixture, losses = TrainingFixture(method).run_warmup(), []
    before = fixture.get_weights()

    def closure():
        losses.append(fixture.closure())
        return losses[-1]

    with torch.no_grad():
        loss = fixture.opt.step(closure)
    assert len(losses) == method.closure_call_count
    assert loss == losses[0]
    assert (
        torch.equal(fixture.evaluated_weights[0], before) == method.evaluates_unperturbed_gradient
    )
    assert not torch.equal(fixture.evaluated_weights[-1], before)
    last = fixture.opt.last
    assert (last.loss, last.perturbed_loss) == (losses[0], losses[-1])
    assert last.passes == method.closure_call_count + method.auxiliary_pass_count
    assert float(last.radius) == pytest.approx(
        float((fixture.evaluated_weights[-1] - before).norm()), rel=1e-4
    )
    assert not last.skipped


@pytest.mark.parametrize("clear", ["optimizer", "model", "in place", "never"])
def test_zero_grad_is_optional_and_old_gradients_are_not_used(method, clear):
    fixture = TrainingFixture(method)
    fixture.model(fixture.x).sum().backward()
    clear_functions = {
        "optimizer": fixture.opt.zero_grad,
        "model": fixture.model.zero_grad,
        "in place": lambda: fixture.model.zero_grad(set_to_none=False),
        "never": lambda: None,
    }

    def closure():
        clear_functions[clear]()
        return fixture.closure()

    for step in range(3):
        torch.manual_seed(100 + step)
        fixture.opt.step(closure)
    assert_identical(fixture.get_weights(), TrainingFixture(method).train().get_weights())


def test_backward_then_step_equals_step_with_closure(method):
    fixture = TrainingFixture(method)
    for step in range(3):
        torch.manual_seed(100 + step)
        fixture.opt.backward(fixture.closure)
        fixture.opt.step()
    assert_identical(
        fixture.get_state_snapshot(), TrainingFixture(method).train().get_state_snapshot()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_parameters_are_restored_exactly_in_original_storage(method, dtype):
    fixture = TrainingFixture(method, dtype=dtype).run_warmup()
    before, addresses = fixture.get_weights(), [p.data_ptr() for p in fixture.model.parameters()]
    pass_addresses = []

    def closure():
        pass_addresses.append([p.data_ptr() for p in fixture.model.parameters()])
        return fixture.closure()

    fixture.opt.backward(closure)
    assert_identical(fixture.get_weights(), before)
    assert pass_addresses == [addresses] * method.closure_call_count
    assert [p.data_ptr() for p in fixture.model.parameters()] == addresses


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.sample_variants(1)
def test_exception_in_any_pass_has_no_side_effects(method, error):
    for failing_index in range(method.closure_call_count + method.auxiliary_pass_count):
        fixture = TrainingFixture(method).run_warmup()
        before, call_indices = fixture.get_state_snapshot(), itertools.count()

        def raise_in_pass(*_, call_indices=call_indices, failing_index=failing_index):
            if next(call_indices) == failing_index:
                raise error

        with fixture.model.register_forward_hook(raise_in_pass), pytest.raises(error):
            fixture.opt.step(fixture.closure)
        assert_identical(fixture.get_state_snapshot(), before)
        assert_identical(
            fixture.train(2, first_step=2).get_state_snapshot(),
            TrainingFixture(method).train(4).get_state_snapshot(),
        )


@pytest.mark.parametrize("base", BASES)
def test_rho_zero_equals_base_optimizer_in_one_pass(method, base):
    fixture = TrainingFixture(method, base=base, size=0).train(4)
    assert len(fixture.evaluated_weights) == 4
    if method.name == "sam-sps":
        return  # it keeps its Polyak step size, which test_peers.py checks
    reference = TrainingFixture(None, base=base)
    for step in range(4):
        torch.manual_seed(100 + step)
        reference.base.zero_grad()
        loss = reference.closure().item()
        gradients = [p.grad for p in reference.model.parameters()]
        scale = (
            method.curvature(loss, flatten_tensors(gradients).double().norm().item())
            if method.curvature
            else 1
        )
        group, learning_rate = reference.base.param_groups[0], reference.base.defaults["lr"]
        if base == "momentum":
            torch._foreach_mul_(gradients, 1 / scale)
        else:
            group["lr"] = learning_rate / scale
        reference.base.step()
    if method.name in ("cssam-gradient", "cssam-own"):  # their norm is summed in another order
        if base != "adamw":  # Adam amplifies rounding error in a bias whose gradient is 0
            torch.testing.assert_close(fixture.model.state_dict(), reference.model.state_dict())
    else:
        assert_identical(fixture.model.state_dict(), reference.model.state_dict())


def test_every_and_start_omit_perturbed_pass(method):
    fixture, perturbed = TrainingFixture(method, create_smooth_model, every=3, start=2), []
    for step in range(9):
        before = fixture.get_weights()
        fixture.train(1, first_step=step)
        if not torch.equal(fixture.evaluated_weights[-1], before):
            perturbed.append(step)
        else:
            assert fixture.opt.last.passes == 1
    assert perturbed == ([2, 8] if method.name == "looksam" else [2, 5, 8])
    delayed = TrainingFixture(method, start=3).train(3)
    assert_identical(delayed.get_weights(), TrainingFixture(method, size=0).train(3).get_weights())


def test_rho_follows_schedule(method):
    scheduled, reference = TrainingFixture(method), TrainingFixture(method)
    rho = scheduled.opt.rho
    scheduled.opt.rho = lambda step: rho / (1 + step)
    for step in range(3):
        reference.opt.rho = rho / (1 + step)
        reference.train(1, first_step=step)
    assert_identical(scheduled.train(3).get_weights(), reference.get_weights())


def test_only_selected_parameters_are_perturbed_and_all_are_trained(method):
    def create_optimizer(base, model):
        return method(base, model, perturb=flatstep.norm_parameters(model))

    fixture = TrainingFixture(create_optimizer).run_warmup()
    before = fixture.get_weights()
    mask = flatten_tensors(
        torch.full_like(p, n.startswith("1.")) for n, p in fixture.model.named_parameters()
    )
    fixture.train(1, first_step=2)
    perturbation = fixture.evaluated_weights[-1] - before
    assert torch.equal(perturbation != 0, mask.bool())
    assert float(perturbation.norm()) == pytest.approx(float(fixture.opt.last.radius), rel=1e-3)
    assert (fixture.get_weights() != before)[:32].all()
    if method.name in ("sam", "gsam", "wsam", "looksam", "friendly-sam", "sam-sps"):
        assert float(fixture.opt.last.radius) == pytest.approx(0.1)


def test_aim_closure_determines_perturbation_and_statistics(method):
    fixture, reference = (TrainingFixture(method, dtype=torch.float64) for _ in range(2))
    for instance in (fixture, reference):
        instance.model[3].p = 0
    aim_closure = flatstep.accumulate(fixture.compute_loss, [slice(0, 4)])
    if not method.supports_aim:
        with pytest.raises(ValueError, match="does not support aim="):
            fixture.opt.step(fixture.closure, aim=aim_closure)
        return
    loss = fixture.opt.step(fixture.closure, aim=aim_closure)
    closures = iter(
        [flatstep.accumulate(reference.compute_loss, [slice(0, 4)]), reference.closure][
            -method.closure_call_count :
        ]
    )
    assert loss == reference.opt.step(lambda: next(closures)())
    assert len(fixture.evaluated_weights) == 1
    assert_identical(fixture.get_state_snapshot(), reference.get_state_snapshot())


def test_maximizing_negated_loss_gives_same_steps(method):
    def compute_negated_loss(batch):
        return -AuxiliaryLoss(fixture.model)(batch)

    def create_base(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01, maximize=True)

    fixture = TrainingFixture(
        method, create_smooth_model, create_base, loss_fn=compute_negated_loss
    )
    for _ in range(3):
        fixture.opt.step(flatstep.accumulate(lambda _: -fixture.compute_loss(), [None]))
    torch.testing.assert_close(
        fixture.get_weights(), TrainingFixture(method, create_smooth_model).train().get_weights()
    )
