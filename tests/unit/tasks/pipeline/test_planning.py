from unittest.mock import Mock

import pytest

from tasks.pipeline.planning import extend_plan_to_new_nodes
from tasks.planning.allocation import ResourceAllocation
from tasks.planning.budget import ExecutionPlan
from tasks.planning.estimator import RuntimeEstimator


@pytest.mark.parametrize(("node_count", "expected"), [(1, 2), (2, 2), (5, 5)])
def test_finalists_are_planned_for_the_nodes_that_have_joined(node_count, expected):
    session = Mock()
    session.executor.list_nodes.return_value = [{"CPU": 4, "GPU": 1}] * node_count
    plan = ExecutionPlan(ResourceAllocation(2, 4, 1), RuntimeEstimator({}, {}, 2), None, {})

    extended = extend_plan_to_new_nodes(session, plan)

    assert extended.allocation == ResourceAllocation(expected, 4, 1)
    assert extended.estimator.concurrent_runs == expected
