"""DDP and FSDP2 on real processes, compared with one process on the joint batch."""

import gc
import itertools
import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.fixtures import (
    BASES,
    TrainingFixture,
    assert_identical,
    create_smooth_model,
    create_stateful_model,
    flatten_tensors,
)
from support.methods import METHODS, METHODS_BY_NAME, AuxiliaryLoss
from support.ranks import AuxiliarySampler, assert_ranks_match, record_gradient_syncs, start_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: N817

import flatstep


@pytest.fixture(scope="module")
def four_ranks():
    with start_ranks(4) as run:
        yield run


def shard_model(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def shard_without_resharding(model):
    shard_model(model, reshard_after_forward=False).set_reshard_after_backward(False)
    return model


WRAPPERS = {
    "ddp": DDP,
    "ddp with bucket views": partial(
        DDP, gradient_as_bucket_view=True, find_unused_parameters=True
    ),
    "fsdp": shard_model,
    "fsdp that keeps gathered weights": shard_without_resharding,
}


class RankFixture(TrainingFixture):
    """One rank's slice of a `TrainingFixture`. Without `wrap`, it has the whole batch."""

    def __init__(
        self, name, wrap=None, shard=None, base="momentum", model=create_smooth_model, **options
    ):
        super().__init__(None, model, dtype=options.pop("dtype", torch.float64))
        rank, world_size = shard or ((dist.get_rank(), dist.get_world_size()) if wrap else (0, 1))
        self.x, self.y, inner = self.x[rank::world_size], self.y[rank::world_size], self.model
        wrap_late = options.pop("wrap_late", False)
        self.model = inner if wrap_late or not wrap else WRAPPERS.get(wrap, wrap)(inner)
        self.base = BASES.get(base, base)(self.model.parameters())
        options.update(
            loss_fn=lambda b: AuxiliaryLoss(self.model)(b),
            sample=AuxiliarySampler(rank, world_size),
        )
        self.opt = METHODS_BY_NAME[name](self.base, self.model, **options)
        if wrap_late:
            self.model = DDP(inner)

    def closure(self):
        (loss := self.compute_loss()).backward()
        return loss

    def get_weights(self):
        getattr(self.model, "reshard", lambda: None)()
        return flatten_tensors(
            getattr(p, "full_tensor", p.detach)() for p in self.model.parameters()
        )


def train_and_summarize(name, wrap=None, options=None):
    fixture = RankFixture(name, wrap, **options or {})
    for step in range(3):
        fixture.train(1, first_step=step)
        with torch.no_grad():
            fixture.compute_loss()  # an evaluation, after which FSDP2 holds gathered weights
    return {
        "weights": fixture.get_weights(),
        **{k: v for k, v in vars(fixture.opt.last).items() if v is not None},
    }


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_ranks_are_identical_and_match_one_process(two_ranks, method, wrap):
    assert_ranks_match(
        two_ranks(train_and_summarize, method.name, wrap), train_and_summarize(method.name)
    )


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_measurements_match_joint_batch(two_ranks, wrap):
    expected = train_and_summarize("cssam-loss", None, {"measure_every": 1})
    assert expected["curvature"] > 0
    assert_ranks_match(
        two_ranks(train_and_summarize, "cssam-loss", wrap, {"measure_every": 1}), expected
    )


def test_optimizer_built_before_ddp_wrapper_matches_one_process(two_ranks, method):
    assert_ranks_match(
        two_ranks(train_and_summarize, method.name, "ddp", {"wrap_late": True}),
        train_and_summarize(method.name),
    )


def train_with_frozen_heap():
    fixture = RankFixture("cssam-loss", "ddp", wrap_late=True)
    gc.freeze()
    frozen_count, unfrozen = gc.get_freeze_count(), []
    weights = fixture.train(3).get_weights()
    # The count falls only by the few frozen objects that reference counting has freed.
    assert frozen_count - 1000 < gc.get_freeze_count() <= frozen_count
    assert any(tracked is unfrozen for tracked in gc.get_objects())
    return weights


def test_wrapper_is_found_in_frozen_heap(two_ranks):
    assert_ranks_match(
        two_ranks(train_with_frozen_heap), train_and_summarize("cssam-loss")["weights"]
    )


def create_zero_base(params):
    return ZeroRedundancyOptimizer(params, torch.optim.AdamW, lr=0.01)


def test_zero_base_matches_one_process(two_ranks, method):
    expected = train_and_summarize(method.name, None, {"base": "adamw"})
    assert_ranks_match(
        two_ranks(train_and_summarize, method.name, "ddp", {"base": create_zero_base}), expected
    )


def resume_with_zero(name, target="opt"):
    uninterrupted, resumed = (RankFixture(name, "ddp", base=create_zero_base) for _ in range(2))
    uninterrupted.train(3).opt.consolidate_state_dict(to=0)
    saved = [uninterrupted.get_state_snapshot() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    resumed.model.load_state_dict(saved[0]["model"])
    getattr(resumed, target).load_state_dict(saved[0]["optimizer"])
    return [fixture.train(4, first_step=3).get_weights() for fixture in (resumed, uninterrupted)]


def test_zero_resumes_exactly(two_ranks, method):
    for resumed, uninterrupted in two_ranks(resume_with_zero, method.name):
        assert_identical(resumed, uninterrupted)


def test_loading_into_zero_base_is_exact_or_raises(two_ranks):
    for resumed, uninterrupted in two_ranks(resume_with_zero, "sam", "base"):
        assert_identical(resumed, uninterrupted)
    with pytest.raises(ValueError, match=r"opt\.load_state_dict"):
        two_ranks(resume_with_zero, "friendly-sam", "base")


def train_with_scaler_and_clipping(name, wrap=None):
    fixture, scaler = RankFixture(name, wrap, base="adamw"), torch.amp.GradScaler("cpu")
    for _ in range(3):
        closure = flatstep.accumulate(fixture.compute_loss, torch.arange(len(fixture.x)).split(4))
        fixture.opt.backward(closure, scaler=scaler)
        scaler.unscale_(fixture.opt)
        nn.utils.clip_grad_norm_(fixture.model.parameters(), 0.1)
        scaler.step(fixture.opt)
        scaler.update()
    return fixture.get_weights()


@pytest.mark.parametrize("wrap", ["ddp with bucket views", "fsdp"])
def test_accumulation_scaling_and_clipping_match_one_process(two_ranks, method, wrap):
    assert_ranks_match(
        two_ranks(train_with_scaler_and_clipping, method.name, wrap),
        train_with_scaler_and_clipping(method.name),
    )


def count_collectives(name, options):
    fixture = RankFixture(name, "ddp", **options)
    gradient_syncs = record_gradient_syncs(fixture.model)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        fixture.opt.step(flatstep.accumulate(fixture.compute_loss, torch.arange(6).split(2)))
    return len(gradient_syncs), [call.args[0].numel() for call in all_reduce.call_args_list]


@pytest.mark.parametrize(
    ("method", "per_rank"),
    [(m, enabled) for m in METHODS for enabled in (False, True) if m.supports_aim or not enabled],
)
def test_pass_has_one_gradient_sync_and_one_small_collective(two_ranks, method, per_rank):
    passes = method.closure_call_count + method.auxiliary_pass_count
    for syncs, collectives in two_ranks(count_collectives, method.name, {"per_rank": per_rank}):
        assert syncs == (1 if per_rank else passes)
        assert collectives == [6] * passes  # three scalars per rank


def train_with_nonfinite_rank(name, wrap, quantity, call_index, uses_scaler, options=None):
    fixture, call_indices = RankFixture(name, wrap, **options or {}).train(2), itertools.count()
    before, scaler = fixture.get_weights(), torch.amp.GradScaler("cpu", 1024, enabled=uses_scaler)

    def closure():
        loss = fixture.compute_loss()
        is_nonfinite = next(call_indices) == call_index and dist.get_rank() == 1
        factor = math.nan if is_nonfinite and quantity == "gradient" else 1
        scaler.scale(loss * factor).backward()
        return loss + {"loss": math.inf, "scale": -5}.get(quantity, 0) if is_nonfinite else loss

    with warnings.catch_warnings(action="ignore"):
        fixture.opt.backward(closure, scaler=scaler)
    scaler.step(fixture.opt)
    scaler.update()
    assert_identical(fixture.get_weights(), before)
    expected_scale = 512 if quantity == "gradient" else 1024
    assert fixture.opt.skipped_steps == 1
    assert scaler.get_scale() == (expected_scale if uses_scaler else 1)
    return fixture.train(1, first_step=2).get_weights()


@pytest.mark.parametrize("wrap", ["ddp with bucket views", "fsdp"])
@pytest.mark.parametrize("quantity", ["loss", "gradient"])
@pytest.mark.parametrize("uses_scaler", [False, True])
@pytest.mark.sample_variants(2)
def test_nonfinite_value_on_one_rank_skips_on_all_ranks(
    two_ranks, method, wrap, quantity, uses_scaler
):
    reference = RankFixture(method.name).train(2)
    reference.opt.param_groups[0]["flatstep_step"] += 1
    expected = reference.train(1, first_step=2).get_weights()
    for call_index in range(method.closure_call_count):
        results = two_ranks(
            train_with_nonfinite_rank, method.name, wrap, quantity, call_index, uses_scaler
        )
        assert_ranks_match(results, expected)


@pytest.mark.parametrize("quantity", ["gradient", "scale"])
def test_invalid_per_rank_perturbation_skips_on_all_ranks(two_ranks, quantity):
    results = two_ranks(
        train_with_nonfinite_rank, "cssam-own", "ddp", quantity, 0, False, {"per_rank": True}
    )
    assert_identical(*results)


def train_on_micro_batches(name, wrap=None):
    fixture = RankFixture(name, wrap)
    slices = [slice(0, 2), slice(2, 6)] if wrap else [slice(0, 4), slice(4, 12)]
    for _ in range(3):
        fixture.opt.step(flatstep.accumulate(fixture.compute_loss, slices))
    return fixture.get_weights()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_composed_method_matches_one_process(two_ranks, composed_method, wrap):
    name = composed_method.name
    assert_ranks_match(two_ranks(train_on_micro_batches, name, wrap), train_on_micro_batches(name))


def run_per_rank_step(name):
    fixture, points = RankFixture(name, "ddp", base="sgd", per_rank=True), []
    fixture.opt.step(lambda: points.append(fixture.get_weights()) or fixture.closure())
    return points[-1], fixture.get_weights()


def test_per_rank_perturbation_is_m_sharpness(two_ranks, method):
    if not method.is_separable:
        with pytest.raises(ValueError, match="does not support per_rank=True"):
            RankFixture(method.name, per_rank=True)
        return
    (first_y, first_weights), (second_y, second_weights) = two_ranks(run_per_rank_step, method.name)
    assert_identical(first_weights, second_weights)
    assert not torch.allclose(first_y, second_y)
    if not method.supports_aim:  # each rank computes a whole update
        fixtures = [RankFixture(method.name, shard=(rank, 2), base="sgd") for rank in range(2)]
        torch.testing.assert_close(
            first_weights, sum(f.train(1).get_weights() for f in fixtures) / 2
        )
        return
    gradients, losses = [], []
    for rank, y in enumerate((first_y, second_y)):
        local = RankFixture(method.name, shard=(rank, 2), base="sgd")
        x = local.get_weights()
        if method.name not in ("gaussian", "ball"):
            points = []
            local.opt.backward(lambda a=local, s=points: s.append(a.get_weights()) or a.closure())
            torch.testing.assert_close(y, points[-1])
        nn.utils.vector_to_parameters(y, local.model.parameters())
        losses.append((loss := local.compute_loss()).detach())
        gradients.append(flatten_tensors(torch.autograd.grad(loss, list(local.model.parameters()))))
    gradient = sum(gradients) / 2
    scale = method.curvature(sum(losses) / 2, gradient.norm()) if method.curvature else 1
    torch.testing.assert_close(first_weights, x - 0.1 * gradient / scale)


def assert_configuration_raises(name, case):
    fixture = RankFixture(
        name, "fsdp" if case == "share one copy" else "ddp", per_rank=case != "join"
    )
    if case == "SyncBatchNorm":
        fixture.model.module.append(nn.SyncBatchNorm(3, affine=False))
    elif case == "another optimizer":
        fixture.base.param_groups[0]["params"].pop()
    elif case == "join":
        fixture.model.join()
    with pytest.raises(RuntimeError, match=case):
        fixture.train(1)
    return True


@pytest.mark.parametrize("case", ["share one copy", "SyncBatchNorm", "another optimizer", "join"])
def test_unsupported_distributed_configuration_raises(two_ranks, case):
    assert all(two_ranks(assert_configuration_raises, "cssam-loss", case))


def assert_fsdp1_raises():
    from torch.distributed.fsdp import FullyShardedDataParallel

    with warnings.catch_warnings(action="ignore"):
        fixture = RankFixture(
            "sam", partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
        )
    with pytest.raises(RuntimeError, match="does not support FSDP1"):
        fixture.train(1)
    return True


def test_fsdp1_raises(two_ranks):
    assert all(two_ranks(assert_fsdp1_raises))


def train_separate_model(name, has_unused_wrapper):
    fixture = RankFixture(name, shard=(dist.get_rank(), 2))
    unused = DDP(fixture.model) if has_unused_wrapper else None
    # Only rank 1 takes a third step, in which a collective would hang.
    weights = fixture.train(2 + dist.get_rank()).get_weights()
    return weights, unused is None


@pytest.mark.parametrize("has_unused_wrapper", [False, True])
def test_separate_models_in_one_group_are_independent(two_ranks, method, has_unused_wrapper):
    results = two_ranks(train_separate_model, method.name, has_unused_wrapper)
    for rank, (weights, _) in enumerate(results):
        assert_identical(
            weights, RankFixture(method.name, shard=(rank, 2)).train(2 + rank).get_weights()
        )


def train_with_batch_norm(name):
    fixture = RankFixture(name, "ddp", model=create_stateful_model).train(3)
    return {"weights": fixture.get_weights(), "count": fixture.model.module[1].num_batches_tracked}


def test_batch_norm_and_dropout_keep_ranks_identical(two_ranks, method):
    first, second = two_ranks(train_with_batch_norm, method.name)
    assert_identical(first, second)
    assert first["count"] == 3


def resume_from_distributed_checkpoint(name, wrap, base, output_directory):
    def create_fixture():
        return RankFixture(name, wrap, base=base, every=2)

    def get_state(fixture):
        fixture.opt.zero_grad()
        return dict(
            zip(("model", "optimizer"), get_state_dict(fixture.model, fixture.opt), strict=True)
        )

    uninterrupted, resumed = create_fixture().train(3), create_fixture()
    dcp.save(get_state(uninterrupted), checkpoint_id=output_directory)
    dcp.load(loaded := get_state(resumed), checkpoint_id=output_directory)
    set_state_dict(
        resumed.model,
        resumed.opt,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
    )
    return [fixture.train(4, first_step=3).get_weights() for fixture in (resumed, uninterrupted)]


@pytest.mark.parametrize(("wrap", "base"), [("ddp", "momentum"), ("fsdp", "adamw")])
def test_distributed_checkpoints_resume_exactly(two_ranks, method, wrap, base, tmp_path):
    results = two_ranks(resume_from_distributed_checkpoint, method.name, wrap, base, tmp_path)
    for resumed, uninterrupted in results:
        assert_identical(resumed, uninterrupted)


def apply_tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train_on_mesh(name, layout):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    outer, inner = mesh.get_coordinate()
    if layout == "hybrid":
        return train_and_summarize(name, partial(shard_model, mesh=mesh))
    if layout == "fsdp over tensor parallel":

        def parallelize_and_shard(model):
            return shard_model(apply_tensor_parallel(model, mesh["inner"]), mesh["outer"])

        return train_and_summarize(
            name, parallelize_and_shard, {"shard": (outer, 2), "base": "sgd"}
        )
    # Two subgroups, each with its own model and rho.
    wrappers = {
        "ddp subgroups": partial(DDP, process_group=mesh.get_group("inner")),
        "fsdp subgroups": partial(shard_model, mesh=mesh["inner"]),
    }
    return train_and_summarize(name, wrappers[layout], {"shard": (inner, 2), "size": 1 + outer})


@pytest.mark.parametrize("layout", ["hybrid", "fsdp over tensor parallel"])
@pytest.mark.sample_variants(1)
def test_two_dimensional_mesh_matches_one_process(four_ranks, method, layout):
    expected = train_and_summarize(
        method.name, None, {"base": "momentum" if layout == "hybrid" else "sgd"}
    )
    assert_ranks_match(four_ranks(train_on_mesh, method.name, layout), expected)


@pytest.mark.parametrize("layout", ["ddp subgroups", "fsdp subgroups"])
@pytest.mark.sample_variants(1)
def test_subgroups_train_independently(four_ranks, method, layout):
    results = four_ranks(train_on_mesh, method.name, layout)
    for group_index in range(2):
        assert_ranks_match(
            results[2 * group_index : 2 * group_index + 2],
            train_and_summarize(method.name, None, {"size": 1 + group_index}),
        )


def train_on_submesh():
    world = DeviceMesh(
        "cpu", [[[0], [1]], [[2], [3]]], mesh_dim_names=("group", "replica", "shard")
    )
    wrap = partial(shard_model, mesh=world["replica", "shard"])
    return train_and_summarize("cssam-loss", wrap, {"shard": (dist.get_rank() % 2, 2)})


def test_hybrid_submesh_matches_one_process(four_ranks):
    assert_ranks_match(four_ranks(train_on_submesh), train_and_summarize("cssam-loss"))


def train_with_local_head(name):
    fixture = RankFixture(name, lambda model: nn.Sequential(DDP(model[0]), *model[1:])).train(4)
    return flatten_tensors(fixture.model[0].parameters())


def test_parameter_outside_wrapper_keeps_wrapped_parameters_identical(two_ranks, method):
    assert_identical(*two_ranks(train_with_local_head, method.name))


def train_after_exception(name, failing_pass):
    fixture = RankFixture(name, "fsdp").train(2)
    call_indices = itertools.count()

    def compute_loss(rows):
        if next(call_indices) == 2 * failing_pass + 1:
            raise MemoryError
        return fixture.compute_loss(rows)

    with pytest.raises(MemoryError):
        fixture.opt.step(flatstep.accumulate(compute_loss, [slice(0, 3), slice(3, 6)]))
    return fixture.train(1, first_step=2).get_weights()


def test_exception_during_accumulation_leaks_no_fsdp_gradient(two_ranks, method):
    expected = train_and_summarize(method.name)["weights"]
    for failing_pass in range(method.closure_call_count):
        assert_ranks_match(two_ranks(train_after_exception, method.name, failing_pass), expected)


def train_with_manual_all_reduce(name):
    def average_gradient(param):
        dist.all_reduce(param.grad.div_(dist.get_world_size()))

    def register_hooks(model):
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(average_gradient)
        return model

    return train_and_summarize(name, register_hooks, {"process_group": dist.group.WORLD})


def test_process_group_with_manual_all_reduce_matches_one_process(two_ranks, method):
    results = two_ranks(train_with_manual_all_reduce, method.name)
    assert_ranks_match(results, train_and_summarize(method.name))


def record_half_precision_points(name):
    fixture, points = RankFixture(name, "ddp", dtype=torch.bfloat16).train(2), []
    before = fixture.get_weights()
    torch.manual_seed(dist.get_rank())
    fixture.opt.step(lambda: points.append(fixture.get_weights()) or fixture.closure())
    assert not torch.equal(points[-1], before)
    return torch.stack([*points, fixture.get_weights()])


def test_half_precision_perturbation_is_identical_on_all_ranks(two_ranks, method):
    assert_identical(*two_ranks(record_half_precision_points, method.name))


class CompilableModel(nn.Module):
    """Has its own forward, because ``Module.compile`` skips the code of torch.nn."""

    def __init__(self):
        super().__init__()
        self.layers = create_smooth_model()

    def forward(self, x):
        return self.layers(x)


def train_compiled_inner_module(name, in_place):
    torch.compiler.reset()
    fixture, graphs = RankFixture(name, shard=(dist.get_rank(), 2), model=CompilableModel), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph.forward

    if in_place:
        fixture.model.compile(backend=record_graph)
    fixture.model = DDP(
        fixture.model if in_place else torch.compile(fixture.model, backend=record_graph)
    )
    weights = fixture.train(3).get_weights()
    assert len(graphs) == 1
    return weights


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["cssam-loss", "gaussian", "two-batch-noise"])
def test_compiled_module_inside_ddp_is_compiled_once(two_ranks, name, in_place):
    results = two_ranks(train_compiled_inner_module, name, in_place)
    assert_ranks_match(results, train_and_summarize(name)["weights"])
