"""Any optimizer that trains on its own works as a base optimizer."""

import io
from copy import deepcopy

import pytest
import torch
from support.backends import Backend, Problem
from support.fixtures import assert_identical

import flatstep

pytorch_optimizer = pytest.importorskip("pytorch_optimizer")
schedulefree = pytest.importorskip("schedulefree")
timm_optim = pytest.importorskip("timm.optim")

WRAPPERS = {
    "timm Lookahead": lambda inner: timm_optim.Lookahead(inner, k=2),
    "Lookahead": lambda inner: pytorch_optimizer.Lookahead(inner, k=2),
    "OrthoGrad": pytorch_optimizer.OrthoGrad,
    "ScheduleFreeWrapper": pytorch_optimizer.ScheduleFreeWrapper,
    "schedulefree wrapper": schedulefree.ScheduleFreeWrapper,
    "AdamWScheduleFree": lambda inner: schedulefree.AdamWScheduleFree(
        inner.param_groups[1]["params"]
    ),
    "Lion": lambda inner: timm_optim.Lion(inner.param_groups[1]["params"], 1e-2),
}


def create_problem(wrapper, method, **options):
    def build_optimizer(inner, model, **options):
        base = WRAPPERS[wrapper](inner)
        optimizer = method(base, model, **options) if method else base
        if hasattr(base, "train"):
            optimizer.train()
        return optimizer

    build_optimizer.auxiliary_pass_count = getattr(method, "auxiliary_pass_count", 0)
    inner_name = "sgd" if wrapper == "schedulefree wrapper" else "adamw"  # it fails over Adam
    return Problem(Backend(), build_optimizer, inner_name, **options)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_rho_zero_matches_wrapper_alone(wrapper):
    actual, expected = create_problem(wrapper, flatstep.SAM, rho=0), create_problem(wrapper, None)
    assert_identical(actual.train(5).model.state_dict(), expected.train(5).model.state_dict())


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sample_variants(2)
def test_resume_is_bit_identical(wrapper, method):
    saved, resumed = (create_problem(wrapper, method) for _ in range(2))
    initial = deepcopy(saved.params[-1].detach())
    torch.save(saved.train(3).optimizer.state_dict(), file := io.BytesIO())
    resumed.model.load_state_dict(saved.model.state_dict())
    resumed.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_identical(*(p.train(3, first=3).model.state_dict() for p in (resumed, saved)))
    assert (resumed.optimizer.steps_taken, resumed.optimizer.skipped_steps) == (6, 0)
    assert not torch.equal(resumed.params[-1], initial)


@pytest.mark.parametrize("wrapper", ["Lookahead", "OrthoGrad"])
def test_state_of_other_method_raises(wrapper):
    state = create_problem(wrapper, flatstep.CSSAM).train(1).optimizer.state_dict()
    with pytest.raises(ValueError, match="saved by CSSAM"):
        create_problem(wrapper, flatstep.SAM).optimizer.load_state_dict(state)


@pytest.mark.parametrize(
    "create", [timm_optim.Adahessian, pytorch_optimizer.AdaHessian, pytorch_optimizer.SophiaH]
)
def test_second_order_base_raises(create):
    with pytest.raises(ValueError, match="create_graph=True"):
        flatstep.SAM(create([torch.ones(1, requires_grad=True)]), None)


def test_bfloat16_parameter_with_float32_gradient_survives_overflow(method):
    problem = Problem(Backend(), method, "sgd", lambda: torch.nn.Linear(4, 3).bfloat16())
    for param in problem.params:
        param.grad_dtype = torch.float32
    scaler = torch.amp.GradScaler("cpu", 8)
    for fault in (0, 2, 0):
        closure = flatstep.accumulate(
            lambda b: problem.compute_loss(*b), [problem.create_batch(0, fault)]
        )
        problem.optimizer.backward(closure, scaler=scaler)
        scaler.step(problem.optimizer)
        scaler.update()
    assert (scaler.get_scale(), problem.optimizer.skipped_steps) == (4, 1)
    for state in problem.optimizer.state_dict()["state"].values():
        assert {tensor.dtype for tensor in state.values()} == {torch.float32}
