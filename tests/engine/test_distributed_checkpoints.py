"""torch.distributed.checkpoint in one process. It loads only the keys that the target has."""

import pytest
import torch.distributed.checkpoint as dcp
from support.fixtures import TrainingFixture, assert_identical
from support.methods import use_two_bases
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import flatstep

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint"
)


class CountingMethod(flatstep.Method):
    """A method whose radius is proportional to a number that it remembers."""

    def passes(self, step):
        count = step.recall("count", 0.0) + 10
        step.remember("count", count)
        step.remember("step", count)  # a name that the engine uses too
        x = yield step.here()
        yield step.at(x.ascent.unit() * (step.rho * count))


def create_counting_method(base, model):
    return CountingMethod(base, model, rho=0.01)


def transfer_checkpoint(source, target, *, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved, loaded = (
        get_optimizer_state_dict(fixture.model, fixture.opt, options=options)
        for fixture in (source, target)
    )
    dcp.save(saved, checkpoint_id="checkpoint")
    dcp.load(loaded, checkpoint_id="checkpoint")
    set_optimizer_state_dict(target.model, target.opt, loaded, options=options)
    target.model.load_state_dict(source.model.state_dict())
    return target


def assert_training_continues_identically(first, second):
    snapshots = [fixture.train(3, first_step=3).get_state_snapshot() for fixture in (first, second)]
    for snapshot in snapshots:  # torch's unflattening leaves empty entries
        snapshot["optimizer"]["state"] = {
            k: v for k, v in snapshot["optimizer"]["state"].items() if v
        }
    assert_identical(*snapshots)


def test_state_initialization_does_not_count_as_step(method):
    fixture = TrainingFixture(method, base="adamw")
    before = fixture.get_weights()
    assert get_optimizer_state_dict(fixture.model, fixture.opt)["state"]
    assert fixture.opt.steps_taken == 0
    assert_identical(fixture.get_weights(), before)


@pytest.mark.parametrize("flatten", [False, True])
def test_two_bases_resume_exactly(method, flatten):
    source, target = (TrainingFixture(use_two_bases(method)) for _ in range(2))
    transfer_checkpoint(source.train(3), target, flatten=flatten)
    assert_training_continues_identically(source, target)


def test_saving_has_no_side_effects(method):
    saved, reference = (
        TrainingFixture(method, base="sgd").train(3),
        TrainingFixture(method, base="sgd").train(3),
    )
    saved.opt.zero_grad()
    get_optimizer_state_dict(saved.model, saved.opt)
    assert_training_continues_identically(saved, reference)


@pytest.mark.parametrize("base", ["sgd", "adamw"])
@pytest.mark.parametrize("target_step_count", [0, 1])
@pytest.mark.sample_variants(2)
def test_flattened_checkpoint_resumes_exactly(method, base, target_step_count):
    uninterrupted, target = (
        TrainingFixture(method, base=base).train(steps) for steps in (3, target_step_count)
    )
    assert_training_continues_identically(
        transfer_checkpoint(uninterrupted, target, flatten=True), uninterrupted
    )


@pytest.mark.parametrize("base", ["sgd", "momentum", "adamw"])
def test_second_flattened_checkpoint_replaces_first(base):
    early, late, target = (
        TrainingFixture(flatstep.FriendlySAM, base=base).train(n) for n in (2, 3, 1)
    )
    transfer_checkpoint(early, target, flatten=True)
    assert_training_continues_identically(transfer_checkpoint(late, target, flatten=True), late)


def test_flattened_checkpoint_loads_after_direct_base_step():
    source, target = (TrainingFixture(flatstep.FriendlySAM, base="adamw") for _ in range(2))
    target.opt.backward(target.closure)
    target.base.step()
    assert_training_continues_identically(
        transfer_checkpoint(source.train(3), target, flatten=True), source
    )


def test_missing_vector_warns():
    state = TrainingFixture(flatstep.FriendlySAM).train().opt.state_dict()
    for entry in state["state"].values():
        del entry["flatstep_average"]
    with pytest.warns(RuntimeWarning, match="lacks this method's vector 'average'"):
        TrainingFixture(flatstep.FriendlySAM).opt.load_state_dict(state)


@pytest.mark.parametrize("flatten", [False, True])
def test_remembered_numbers_resume(flatten):
    uninterrupted = TrainingFixture(create_counting_method).train(3)
    assert_training_continues_identically(
        transfer_checkpoint(
            uninterrupted, TrainingFixture(create_counting_method), flatten=flatten
        ),
        uninterrupted,
    )


def test_remembered_number_does_not_overwrite_step_index():
    fixture = TrainingFixture(create_counting_method).train(3)
    assert fixture.opt.steps_taken == 3
    assert fixture.opt.last.radius.item() == pytest.approx(0.3)
