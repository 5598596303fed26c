import itertools
import math

import numpy as np
import ot
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from sedfbda.losses import TransportLoss, exact_plan, ramp_up, sample_active_frames, sample_inactive_frames
from sedfbda.losses.assignment import solve_assignment


def cross_entropy(label, probability):
    return -(label * math.log(probability) + (1 - label) * math.log(1 - probability))


def cheapest(cost):
    """The mean cost of the best one-to-one matching, by trying them all."""
    return min(
        np.mean([row[j] for row, j in zip(cost, order, strict=True)])
        for order in itertools.permutations(range(len(cost)))
    )


@pytest.mark.parametrize("seed", range(10))
def test_plans_equal_brute_force(seed):
    torch.manual_seed(seed)
    size = 1 + seed % 6
    cost = 1000 * torch.randn(size, size, dtype=torch.double)  # negative costs, which POT alone gets wrong
    plan = exact_plan(cost)
    assert float((plan * cost).sum()) == pytest.approx(cheapest(cost.tolist()))
    for axis in (0, 1):
        np.testing.assert_allclose(plan.sum(axis), 1 / size)


def test_a_large_or_oblong_plan_is_optimal():
    cost = torch.rand(300, 150, dtype=torch.double)
    doubled = cost.repeat(1, 2)
    assert float((exact_plan(cost) * cost).sum()) == pytest.approx(
        float(doubled[linear_sum_assignment(doubled)].mean())
    )


@pytest.mark.parametrize("kind", ["clouds", "ties", "constant", "outlier", "tiny", "repeats"])
def test_a_large_square_plan_costs_what_pots_does(kind):
    torch.manual_seed(0)
    clouds = torch.cdist(torch.randn(200, 3), 2 + torch.randn(200, 3)).square().double()
    costs = {"clouds": clouds, "ties": -clouds.round(), "constant": 0 * clouds + 7, "tiny": 1e-9 * clouds}
    costs["repeats"] = clouds[:4].repeat(50, 1)
    cost = costs.get(kind, clouds.index_fill(0, torch.tensor(0), 1e6))
    plan, spread = exact_plan(cost), float(cost.std()) or 1
    expected = spread * ot.emd2([], [], ((cost - cost.min()) / spread).numpy()) + float(cost.min())
    assert float((plan * cost).sum()) == pytest.approx(expected, rel=1e-8)
    for axis in (0, 1):
        np.testing.assert_allclose(plan.sum(axis), 1 / 200)


@pytest.mark.parametrize("seed", range(60))
def test_an_assignment_costs_what_pots_plan_does(seed):
    random = np.random.default_rng(seed)
    size, level_count = random.integers(0, 70), random.choice([2, 10, 10**6])  # few levels give many ties
    cost = (random.integers(level_count, size=(size, size)) * random.choice([-1e-6, 1, 1e9])).astype(np.float32)
    columns, scaled = solve_assignment(cost), cost.astype(float) / max(1e-30, np.abs(cost).max(initial=0)) + 1
    assert sorted(columns) == list(range(size))
    if size:
        assert scaled[np.arange(size), columns].mean() == pytest.approx(ot.emd2([], [], scaled), abs=1e-10)


def test_each_eligible_frame_is_sampled_equally_often():
    torch.manual_seed(0)
    source = torch.tensor([[1, 0]] * 6 + [[0, 1]] * 3 + [[1, 1], [0, 0]]).bool()
    draws = torch.cat([sample_active_frames(source, source[4:8])[0].flatten() for _ in range(600)])
    np.testing.assert_allclose(draws.bincount(minlength=11) / 600, [1 / 3] * 6 + [2 / 3] * 3 + [0, 0], atol=0.07)


@pytest.mark.parametrize("seed", range(5))
def test_equations_10_and_11_against_a_loop(seed):
    torch.manual_seed(seed)
    # Two frames each of classes 0 and 1 and of silence, and then an overlap, which must be passed over.
    labels = torch.tensor([[1.0, 0, 0]] * 2 + [[0, 1, 0]] * 2 + [[0, 0, 0]] * 2 + [[1, 1, 0]])
    pseudo, (source, target) = 0.55 * labels + 0.01 + 0.4 * torch.rand(7, 3), torch.randn(2, 7, 4)

    def distance(i, j):
        return 0.2 * sum((a - b) ** 2 for a, b in zip(source[i].tolist(), target[j].tolist(), strict=True))

    def label_cost(i, j):
        return 5 * sum(map(cross_entropy, labels[i].tolist(), pseudo[j].tolist(), strict=True))

    result = TransportLoss()(source, labels, target, pseudo)
    active = cheapest([[distance(i, j) + label_cost(i, j) for j in range(4)] for i in range(4)]) / 2
    assert float(result.active) == pytest.approx(active, rel=1e-4)
    assert float(result.inactive) == pytest.approx(
        cheapest([[distance(i, j) for j in (4, 5)] for i in (4, 5)]), rel=1e-4
    )
    assert result.diagnostics() == {
        "common_classes": 2,
        "frames_per_class": 2,
        "inactive_frames": 2,
        "class_agreement": 1,
    }


def test_transport_gradients_reach_only_the_sampled_frames():
    labels = torch.tensor([[1.0, 0], [0, 0], [1, 1]])
    source, target, pseudo = (tensor.requires_grad_() for tensor in (*torch.randn(2, 3, 4).clone(), 0.1 + 0.8 * labels))
    result = TransportLoss()(source, labels, target, pseudo)
    (result.active + result.inactive).backward()
    assert [tensor.grad.any(1).tolist() for tensor in (source, target)] == [[True, True, False]] * 2
    assert pseudo.grad.any(1).tolist() == [True, False, False]
    assert not result.plan.requires_grad


@pytest.mark.parametrize("seed", range(40))
def test_sampling_properties(seed):
    torch.manual_seed(seed)
    domains = [torch.rand(frames, 5) < 0.4 * torch.rand(5) ** 2 for frames in (30, 70)]
    solo = [[sum(row[c] and sum(row) == 1 for row in domain.tolist()) for c in range(5)] for domain in domains]
    common = [c for c in range(5) if solo[0][c] and solo[1][c]]
    fewest = min((counts[c] for counts in solo for c in common), default=0)
    for domain, drawn in zip(domains, sample_active_frames(*domains), strict=True):
        assert drawn.shape == (len(common), fewest)
        assert len(drawn.unique()) == drawn.numel()
        for column, frames in zip(common, drawn, strict=True):
            assert (domain[frames] == (torch.arange(5) == column)).all()
    for domain, drawn in zip(domains, sample_inactive_frames(*domains), strict=True):
        assert len(drawn.unique()) == len(drawn) == min(int((~one.any(1)).sum()) for one in domains)
        assert not domain[drawn].any()


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr("ot.emd", lambda *_, **__: pytest.fail("reached the solver"))


def test_no_common_class_and_no_inactive_frame_cost_nothing(no_solver):
    source, labels = torch.randn(3, 4, requires_grad=True), torch.tensor([[1.0, 0]] * 3)
    result = TransportLoss()(source, labels, torch.randn(3, 4), 1 - labels)
    assert result.active == result.inactive == 0
    (result.active + result.inactive).backward()  # still part of the graph, as DDP needs
    assert not source.grad.any()


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_non_finite_embedding_is_an_error_before_the_solver(no_solver, value):
    labels, target = torch.tensor([[1.0, 0], [0, 0]]), torch.randn(2, 4)
    target[0, 0] = value
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        TransportLoss()(torch.randn(2, 4), labels, target, labels)


def test_ramp_up():
    assert [ramp_up(step, 10) for step in (0, 5, 10, 99)] == [math.exp(-5), math.exp(-1.25), 1, 1]
