"""The `torch.optim.Optimizer` interface, and exact resumption from a checkpoint."""

import copy
import io
import pickle

import pytest
import torch
from support.fixtures import BASES, TrainingFixture, assert_identical, create_smooth_model
from torch.optim import lr_scheduler

import flatstep


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def get_vector_keys(fixture):
    return {f"flatstep_{name}" for name in fixture.opt.remembers}


def test_groups_state_and_defaults_are_shared_with_base(method):
    fixture = TrainingFixture(method).train(1)
    assert isinstance(fixture.opt, torch.optim.Optimizer)
    for loader in (fixture.opt, fixture.base):
        loader.load_state_dict(fixture.opt.state_dict())
        for name in ("param_groups", "state", "defaults"):
            assert getattr(fixture.opt, name) is getattr(fixture.base, name)
    added_keys = (
        fixture.base.param_groups[0].keys() - TrainingFixture(None).base.param_groups[0].keys()
    )
    assert all(key.startswith("flatstep_") for key in added_keys)
    for state in fixture.base.state.values():
        assert state.keys() == {"momentum_buffer"} | get_vector_keys(fixture)
        assert all(map(torch.is_tensor, state.values()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("owner_name", ["opt", "base"])
def test_scheduler_controls_base_learning_rate(method, owner_name):
    fixture, reference = TrainingFixture(method, base="sgd"), TrainingFixture(method, base="sgd")
    scheduler = lr_scheduler.ExponentialLR(getattr(fixture, owner_name), 0.5)
    for step in range(3):
        reference.base.param_groups[0]["lr"] = 0.1 * 0.5**step
        reference.train(1, first_step=step)
        fixture.train(1, first_step=step)
        assert fixture.opt.param_groups[0]["lr"] == 0.1 * 0.5**step
        scheduler.step()
    assert_identical(fixture.get_weights(), reference.get_weights())


def test_tensor_learning_rate_is_not_modified(method):
    learning_rate = torch.tensor(0.125)
    fixture = TrainingFixture(
        method, base=lambda params: torch.optim.SGD(params, lr=learning_rate, fused=True)
    ).train()
    assert fixture.opt.param_groups[0]["lr"] is learning_rate
    assert learning_rate.item() == 0.125
    reference = TrainingFixture(
        method, base=lambda params: torch.optim.SGD(params, lr=0.125)
    ).train()
    torch.testing.assert_close(fixture.get_weights(), reference.get_weights())


def test_hooks_are_called_once(method):
    fixture, calls = TrainingFixture(method), []
    names = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    names += ["load_state_dict_pre", "load_state_dict_post"]
    for owner in (fixture.opt, fixture.base):
        for name in names:
            getattr(owner, f"register_{name}_hook")(lambda opt, *_, n=name: calls.append((n, opt)))
    fixture.train(1).opt.load_state_dict(fixture.opt.state_dict())
    for owner in (fixture.opt, fixture.base):
        assert [name for name, opt in calls if opt is owner] == names


def test_added_group_is_perturbed_and_trained(method):
    def create_first_layer_base(params):
        return BASES["momentum"](list(params)[:2])

    extended, reference = (
        TrainingFixture(method, create_smooth_model, base)
        for base in (create_first_layer_base, "momentum")
    )
    extended.opt.add_param_group({"params": list(extended.model.parameters())[2:]})
    assert_identical(extended.train().get_weights(), reference.train().get_weights())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_trains_identically_and_independently(method, clone):
    fixture = TrainingFixture(method, every=2)
    scheduler = lr_scheduler.StepLR(fixture.opt, 100)
    duplicate = clone(fixture.train(1))
    before = fixture.get_state_snapshot()
    duplicate.train(3, first_step=1)
    assert_identical(fixture.get_state_snapshot(), before)
    assert_identical(
        duplicate.get_state_snapshot(), fixture.train(3, first_step=1).get_state_snapshot()
    )
    assert scheduler.optimizer is fixture.opt


@pytest.mark.parametrize("base", ["sgd", "adamw"])
def test_state_contains_only_tensors_before_first_perturbed_step(base):
    fixture = TrainingFixture(flatstep.LookSAM, base=base, start=5)
    next(fixture.model.parameters()).requires_grad_(False)
    values = [value for entry in fixture.train(2).opt.state.values() for value in entry.values()]
    assert {type(value) for value in values} == {torch.Tensor}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(("source", "target"), [("opt", "opt"), ("opt", "base"), ("base", "opt")])
@pytest.mark.sample_variants(3)
def test_resuming_is_bit_identical(method, base, source, target):
    saved, resumed = (TrainingFixture(method, base=base, every=2).train(steps) for steps in (3, 0))
    resumed.model.load_state_dict(saved.model.state_dict())
    getattr(resumed, target).load_state_dict(save_and_load(getattr(saved, source).state_dict()))
    uninterrupted = TrainingFixture(method, base=base, every=2).train(7)
    assert_identical(
        resumed.train(4, first_step=3).get_state_snapshot(), uninterrupted.get_state_snapshot()
    )


def test_checkpoint_has_no_temporary_buffers_and_base_checkpoint_loads(method):
    fixture, plain = (
        TrainingFixture(method, base="adamw").train(2),
        TrainingFixture(None, base="adamw").train(2),
    )
    state, plain_state = fixture.opt.state_dict(), save_and_load(plain.opt.state_dict())
    vector_keys = get_vector_keys(fixture)
    assert state.keys() == plain_state.keys()
    assert [s.keys() - vector_keys for s in state["state"].values()] == [
        s.keys() for s in plain.opt.state.values()
    ]
    assert not any(torch.is_tensor(value) for value in state["param_groups"][0].values())
    fixture.opt.load_state_dict(plain_state)
    expected = {
        key: entry | dict.fromkeys(vector_keys, torch.zeros_like(entry["exp_avg"]))
        for key, entry in plain.opt.state_dict()["state"].items()
    }
    assert_identical(fixture.base.state_dict()["state"], expected)
    assert fixture.train(1).opt.steps_taken == 1


def test_checkpoint_with_later_format_raises(method):
    fixture = TrainingFixture(method)
    state = fixture.opt.state_dict()
    assert state["param_groups"][0]["flatstep_format"] == 2
    state["param_groups"][0]["flatstep_format"] = 3
    with pytest.raises(ValueError, match="Upgrade flatstep"):
        fixture.opt.load_state_dict(state)


def test_checkpoint_of_frozen_model_is_complete(method):
    fixture = TrainingFixture(method, base="sgd").train(3)
    before = fixture.get_state_snapshot()
    fixture.model.requires_grad_(False)
    assert_identical(fixture.get_state_snapshot(), before)


def create_other_method_state():
    class OtherMethod(flatstep.SAM):
        pass

    return save_and_load(TrainingFixture(OtherMethod).train(2).opt.state_dict())


def test_checkpoint_names_its_method(method):
    opt = TrainingFixture(method).train(1).opt
    numbers = dict(opt.state_dict()["param_groups"][0]["flatstep_numbers"])
    assert numbers["flatstep_method"] == type(opt).__name__


def test_checkpoint_of_other_method_loads_only_through_base(method):
    fixture, state = TrainingFixture(method), create_other_method_state()
    before = fixture.get_state_snapshot()
    with pytest.raises(ValueError, match=r"(?s)saved by OtherMethod.*opt\.base\.load_state_dict"):
        fixture.opt.load_state_dict(state)
    assert_identical(fixture.get_state_snapshot(), before)
    fixture.opt.base.load_state_dict(state)
    assert fixture.train(1).opt.steps_taken == 3
    TrainingFixture(method).opt.load_state_dict(fixture.opt.state_dict())


@pytest.mark.filterwarnings("ignore:The checkpoint lacks")
def test_format_1_checkpoint_names_no_method_and_loads(method):
    fixture, state = TrainingFixture(method), create_other_method_state()
    state["param_groups"][0].update(flatstep_format=1, flatstep_numbers=())
    fixture.opt.load_state_dict(state)
    assert fixture.train(1).opt.steps_taken == 3
